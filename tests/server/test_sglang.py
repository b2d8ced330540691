"""SGLang's native routes."""

import base64

import numpy as np
import pytest
import torch

from tests.support.server import assert_refused, wait_for

IDS = list(range(40, 120))
GREEDY = {"temperature": 0, "max_new_tokens": 6, "ignore_eos": True}


def generate(server, sampling=(), **fields):
    return server.ok("/generate", {"sampling_params": GREEDY | dict(sampling), **fields})


def test_shapes_of_single_batched_and_sampled_replies(tiny):
    one = generate(tiny, text="Hi", rid="mine", unknown_field=1)
    assert one["meta_info"]["finish_reason"] == {"type": "length", "length": 6}
    assert [one["meta_info"][key] for key in ("id", "prompt_tokens")] == ["mine", 2]
    lengths = [GREEDY, GREEDY | {"max_new_tokens": 2}]
    batch = tiny.ok("/generate", {"text": ["Hi", "Hi"], "sampling_params": lengths})
    assert [reply["output_ids"] for reply in batch] == [one["output_ids"], one["output_ids"][:2]]
    assert len(generate(tiny, {"n": 3}, text="Hi")) == 3
    token = one["output_ids"][0]
    stopped = generate(tiny, {"stop_token_ids": [token]}, text="Hi")
    assert stopped["meta_info"]["finish_reason"] == {"type": "stop", "matched": token}


def test_streams_are_cumulative(tiny):
    body = {"input_ids": [IDS, IDS[:5]], "sampling_params": GREEDY, "return_logprob": True}
    events = tiny.post("/generate", body | {"stream": True}).events
    for index, whole in enumerate(tiny.ok("/generate", body)):
        own = [event for event in events if event["index"] == index]
        for event in own:
            scored = [token for _, token, _ in event["meta_info"]["output_token_logprobs"]]
            assert scored == event["output_ids"] == whole["output_ids"][: len(scored)]
        assert (own[-1]["text"], own[-1]["output_ids"]) == (whole["text"], whole["output_ids"])


@pytest.mark.parametrize("start", [0, 70])
def test_f14_logprobs_match_transformers(tiny, reference, start):
    reply = generate(
        tiny,
        {"temperature": 0.5},
        input_ids=IDS,
        return_logprob=True,
        logprob_start_len=start,
        top_logprobs_num=2,
        token_ids_logprob=[9, 200],
        return_text_in_logprobs=True,
    )
    meta, output = reply["meta_info"], reference(IDS + reply["output_ids"])
    assert meta["input_token_logprobs"][0][:2] == [None, IDS[start]]
    assert meta["input_top_logprobs"][0] is meta["input_token_ids_logprobs"][0] is None
    inputs = output.logprobs[start : len(IDS) - 1]
    outputs = (output.logits[0, len(IDS) - 1 : -1] / 0.5).log_softmax(-1)
    for side, rows, tokens in (
        ("input", inputs, IDS[start + 1 :]),
        ("output", outputs, reply["output_ids"]),
    ):
        names = ("token_logprobs", "top_logprobs", "token_ids_logprobs")
        lists = [meta[f"{side}_{name}"][side == "input" :] for name in names]
        for row, token, own, top, chosen in zip(rows, tokens, *lists, strict=True):
            entries = [own, *top, *chosen]
            ids = [token, *row.topk(2).indices.tolist(), 9, 200]
            assert [entry[1] for entry in entries] == ids and own[2]
            assert [entry[0] for entry in entries] == pytest.approx(row[ids].tolist(), abs=1e-3)
    mean = inputs[range(len(inputs)), IDS[start + 1 :]].mean().item()
    assert meta["input_mean_logprob"] == pytest.approx(mean, abs=1e-3)


def test_embedding_inputs_act_as_their_tokens_and_are_cached_by_content(tiny, reference):
    rows = reference.model.get_input_embeddings().weight
    first, again = (generate(tiny, input_embeds=rows[IDS].tolist()) for _ in range(2))
    other = generate(tiny, input_embeds=rows[IDS[::-1]].tolist())
    assert first["output_ids"] == again["output_ids"] == generate(tiny, input_ids=IDS)["output_ids"]
    assert other["output_ids"] == generate(tiny, input_ids=IDS[::-1])["output_ids"]
    assert [each["meta_info"]["cached_tokens"] for each in (first, again, other)] == [0, 64, 0]


@pytest.mark.parametrize(
    "sampling", [{}, {"regex": "abcdefgh.*", "stop": "cd", "max_new_tokens": 99}]
)
def test_experts_match_transformers(tiny, reference, sampling):
    reply = generate(tiny, sampling, input_ids=IDS, return_routed_experts=True)
    meta = reply["meta_info"]
    experts = np.frombuffer(base64.b64decode(meta["routed_experts"]), "<i4")
    routers = torch.stack(reference(IDS + reply["output_ids"][:-1]).router_logits, dim=1)
    expected = routers.topk(2).indices.sort().values.tolist()
    assert np.sort(experts.reshape(meta["routed_experts_shape"])).tolist() == expected


def test_encode_agrees_with_embeddings(tiny):
    (entry,) = tiny.ok("/v1/embeddings", {"input": "Hello"})["data"]
    assert tiny.ok("/encode", {"text": "Hello"})["embedding"] == pytest.approx(entry["embedding"])
    assert len(tiny.ok("/encode", {"input_ids": [[5], [6, 7]]})) == 2


@pytest.mark.parametrize(
    ("path", "advice"), [("/generate", "belongs in sampling_params"), ("/encode", "not supported")]
)
def test_only_a_route_that_reads_sampling_params_points_to_them(tiny, path, advice):
    reply = tiny.post(path, {"text": "Hi", "truncate_prompt_tokens": 1})
    assert_refused(reply, "truncate_prompt_tokens")
    assert advice in reply.json["error"]["message"]


def test_f18_abort_by_rid(tiny):
    endless = GREEDY | {"max_new_tokens": 8000}
    body = {"text": ["a", "b"], "rid": ["first", "second"], "sampling_params": endless}
    pending = tiny.send("/generate", body)
    wait_for(lambda: tiny.metrics()["requests_running"] == 2)
    for rid in ("unknown", "", "first", "first"):
        tiny.ok("/abort_request", {"rid": rid})
    wait_for(lambda: tiny.metrics()["requests_running"] == 1)
    assert tiny.post("/flush_cache").status == 400
    tiny.ok("/abort_request", {"abort_all": True})
    replies = pending.finish().json
    assert [reply["meta_info"]["finish_reason"]["type"] for reply in replies] == ["abort"] * 2
    tiny.wait_until_idle()


def test_flush_cache(tiny):
    generate(tiny, input_ids=IDS)
    assert generate(tiny, input_ids=IDS)["meta_info"]["cached_tokens"] > 0
    assert generate(tiny, input_ids=IDS, extra_key="other")["meta_info"]["cached_tokens"] == 0
    tiny.ok("/flush_cache?timeout=60")
    assert generate(tiny, input_ids=IDS)["meta_info"]["cached_tokens"] == 0


@pytest.mark.parametrize(("mode", "ending"), [("in_place", "length"), (None, "abort")])
def test_pause_and_continue(tiny, mode, ending):
    sampling = GREEDY | {"max_new_tokens": 400 if mode else 8000}
    running = tiny.send("/generate", {"text": "a", "sampling_params": sampling, "stream": True})
    running.next_event()
    tiny.ok("/pause_generation", {"mode": mode})
    try:
        steps = tiny.metrics()["steps_total"]
        waiting = tiny.send("/generate", {"text": "b", "sampling_params": GREEDY})
        wait_for(lambda: tiny.metrics()["requests_queued"] == 1)
        assert tiny.metrics()["steps_total"] == steps
        assert (tiny.get("/health").status, tiny.get("/health_generate").status) == (200, 503)
    finally:
        tiny.ok("/continue_generation")
    assert running.finish().events[-1]["meta_info"]["finish_reason"]["type"] == ending
    assert len(waiting.finish().json["output_ids"]) == 6
    assert_refused(tiny.post("/pause_generation", {"mode": "later"}), "mode")


def test_profile(tiny, tmp_path):
    assert tiny.post("/stop_profile").status == 400
    tiny.ok("/start_profile", {"output_dir": str(tmp_path)})
    assert tiny.get("/health_generate").status == 200
    tiny.ok("/stop_profile")
    assert any(path.stat().st_size for path in tmp_path.iterdir())


def test_info(tiny):
    assert tiny.get("/get_model_info").json["model_type"] == "qwen3_moe"
    info = tiny.get("/get_server_info").json
    assert (info["context_length"], info["max_total_num_tokens"]) == (8192, 16384)


def test_tokenize_and_detokenize(smol):
    texts = ["añ 龘𓀀 z", "", "word " * 9000]
    reply = smol.ok("/tokenize", {"prompt": texts})
    assert reply["count"] == list(map(len, reply["tokens"])) and reply["count"][2] > 8192
    assert smol.ok("/detokenize", {"tokens": reply["tokens"]})["text"] == texts
    assert_refused(smol.post("/detokenize", {"tokens": [5, 49152]}), "tokens")
