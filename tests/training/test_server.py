"""Updates, sleep and adapters through one real server, against transformers and peft."""

import base64
import copy
import json
import pickle
import subprocess
import sys

import pytest
import torch

from tests.quant.support import edited
from tests.support.engine import random_prompts, reference_model
from tests.support.server import PATIENCE, ROOT, Server, assert_refused, wait_for
from tests.training.support import (
    DISK,
    DISTRIBUTED,
    GREEDY,
    PROMPT,
    SLEEP,
    TENSOR,
    WAKE,
    announcement,
    as_body,
    assert_fails,
    assert_from,
    assert_serves,
    broadcast,
    in_buckets,
    join,
    request,
    retrained,
    tensors_in,
)

QUERY, CACHED = "model.layers.0.self_attn.q_proj.weight", 192  # whole pages of the prompt


@pytest.fixture(scope="module")
def old(checkpoints):
    return checkpoints("llama")


@pytest.fixture(scope="module")
def new(old, tmp_path_factory):
    return retrained(old, tmp_path_factory.mktemp("new") / "model")


@pytest.fixture(scope="module")
def tuned(old, tmp_path_factory):
    """Three of peft's models, each with its folder."""
    from peft import LoraConfig, get_peft_model

    torch.manual_seed(0)
    settings = LoraConfig(r=4, target_modules="all-linear", init_lora_weights=False)
    models = [get_peft_model(copy.deepcopy(reference_model(old)), settings) for _ in range(3)]
    for model in models:
        model.folder = str(tmp_path_factory.mktemp("adapter"))
        model.eval().save_pretrained(model.folder)
    return models


@pytest.fixture(scope="module")
def running(old, tuned):
    cache = ("cache=hierarchical", "cache.host_gb=0.01", "cache.pool_tokens=1024")
    lora = ("lora=torch", f"lora.adapters.a={tuned[0].folder}")
    with Server(f"model.path={old}", "cache.page_size=16", *cache, *lora) as server:
        yield server.ready()


@pytest.fixture
def server(running, old):
    running.ok(DISK, {"model_path": str(old), "weight_version": "old"})
    return running


def started(server, count=300, **fields):
    """A request that is decoding, held still."""
    pending = server.send("/generate", request(count=count, stream=True, **fields))
    pending.next_event()
    server.ok("/pause_generation", {"mode": "in_place"})
    assert server.metrics()["requests_running"] == 1
    return pending


def submitted(server, body):
    before = server.metrics()["prompt_tokens_total"]
    pending = server.send("/generate", body)
    wait_for(lambda: server.metrics()["prompt_tokens_total"] > before)
    return pending


def push_to_the_host(server):
    server.ok("/generate", request(random_prompts(1010, seed=9)[0], 1))


@pytest.mark.parametrize("kind", ["disk", "tensor", "distributed"])
def test_f17_no_tier_keeps_the_old_weights(server, old, new, kind):
    assert assert_serves(server, old)["weight_version"] == "old"
    push_to_the_host(server)
    loaded = server.metrics()["host_loaded_tokens_total"]
    assert_serves(server, old, cached=CACHED)
    assert server.metrics()["host_loaded_tokens_total"] > loaded
    push_to_the_host(server)

    if kind == "disk":
        server.ok(DISK, {"model_path": str(new), "weight_version": kind, "flush_cache": False})
        assert server.get("/model_info").json["model_path"] == str(new)
    else:
        group = kind == "distributed" and join(server)
        server.ok("/begin_weight_update")
        for bucket in in_buckets(tensors_in(new), 3):
            broadcast(server, group, bucket) if group else server.ok(TENSOR, as_body(bucket))
        server.ok("/end_weight_update", {"weight_version": kind})
    assert server.metrics()["host_pages_cached"] == 0
    assert assert_serves(server, new)["weight_version"] == kind
    assert server.ok("/v1/completions", {"prompt": "Hi"})["metadata"] == {"weight_version": kind}
    assert server.get("/model_info").json["weight_version"] == kind


def test_f17_an_update_waits_for_running_requests(server, old, new):
    pending = server.send("/generate", request(count=300, stream=True))
    pending.next_event()
    assert server.ok(DISK, {"model_path": str(new)})["num_paused_requests"] == 0
    last = pending.finish().events[-1]
    assert_from(old, last)
    assert last["meta_info"]["weight_version"] == "old"
    assert assert_serves(server, new)["weight_version"] != "old"


@pytest.mark.parametrize("mode", ["in_place", "retract"])
def test_f17_but_not_for_paused_ones(server, new, mode):
    pending = started(server)
    server.ok("/pause_generation", {"mode": mode})
    assert (server.metrics()["kv_pages_held"] == 0) == (mode == "retract")
    assert server.ok(DISK, {"model_path": str(new)})["num_paused_requests"] == 1
    server.ok("/continue_generation")
    last = pending.finish().events[-1]
    if mode == "retract":  # all of its KV was made again
        before, meta = PROMPT + last["output_ids"][:-5], last["meta_info"]
        meta["output_token_logprobs"] = meta["output_token_logprobs"][-5:]
        assert_from(new, last | {"output_ids": last["output_ids"][-5:]}, before)
    assert_serves(server, new, cached=CACHED * (mode == "retract"))


def test_requests_wait_for_the_last_bucket(server, new):
    first, second = in_buckets(tensors_in(new), 2)
    server.ok("/begin_weight_update")
    server.ok(TENSOR, as_body(first))
    waiting, aborted = (submitted(server, request(rid=name)) for name in ("stays", "goes"))
    server.ok("/continue_generation")
    server.ok("/abort_request", {"rid": "goes"})
    assert aborted.finish().json["meta_info"]["finish_reason"]["type"] == "abort"
    server.ok(TENSOR, as_body(second, weight_version="whole"))
    server.ok("/end_weight_update")
    reply = waiting.finish().json
    assert_from(new, reply)
    assert reply["meta_info"]["weight_version"] == "whole"


def test_f17_a_refused_update_changes_nothing(server, old, new, tmp_path):
    with edited(new, tmp_path / "shape") as tensors:
        tensors["model.norm.weight"] = torch.ones(3)
    with edited(new, tmp_path / "rope", rms_norm_eps=0.5):
        pass
    good = tensors_in(new)
    pickled = base64.b64encode(pickle.dumps([1])).decode()
    group, query = join(server), announcement({QUERY: good[QUERY]})
    place = {"master_address": "127.0.0.1", "master_port": server.port, "rank_offset": 1}
    assert_serves(server, old)
    for route, body, words in [
        (DISK, {"model_path": str(tmp_path / "shape")}, "model.norm.weight"),
        (DISK, {"model_path": str(tmp_path / "rope")}, "rms_norm_eps"),
        (DISK, {"model_path": str(tmp_path / "none")}, "model_path"),
        (TENSOR, as_body(good | {QUERY: torch.ones(2, 2)}), "has the shape [2, 2]"),
        (TENSOR, as_body(good | {QUERY: good[QUERY].long()}), "torch.int64"),
        (TENSOR, as_body(good | {"extra.weight": torch.ones(1)}), "extra.weight"),
        (TENSOR, {"serialized_named_tensors": [pickled]}, "safetensors"),
        (TENSOR, {"serialized_named_tensors": "é!"}, "base64"),
        (DISTRIBUTED, query | {"shapes": [[4, 4]]}, "has the shape [4, 4]"),
        (DISTRIBUTED, query | {"shapes": [[2**31 - 1] * 4]}, QUERY),
        (DISTRIBUTED, query | {"dtypes": ["load"]}, "no such type"),
        (DISTRIBUTED, query | {"dtypes": []}, "dtypes"),
        (DISTRIBUTED, query | {"group_name": "other"}, "group_name"),
        ("/init_weights_update_group", place | {"world_size": 2}, "use gloo"),
        ("/init_weights_update_group", place | {"world_size": 1, "backend": "gloo"}, "world_size"),
        ("/end_weight_update", {}, "no update has begun"),
        (SLEEP, {"tags": ["all"]}, "tags"),
    ]:
        assert_fails(server.post(route, body), words)
    assert assert_serves(server, old, cached=CACHED)["weight_version"] == "old"
    broadcast(server, group, good)
    assert_serves(server, new)
    server.ok("/destroy_weights_update_group")


def test_after_a_broken_transfer_only_a_full_update_helps(server, new):
    first, second = in_buckets(tensors_in(new), 2)
    group = join(server, timeout=2)
    server.ok("/begin_weight_update")
    broadcast(server, group, first)
    waiting = submitted(server, request())
    update = server.send(DISTRIBUTED, announcement(second))
    group.broadcast([next(iter(second.values()))]).wait()  # and no more
    assert_fails(update.finish(), "failed midway")
    assert_fails(waiting.finish(), "failed midway", 503)
    assert_fails(server.post("/end_weight_update"), "failed midway")
    server.ok(TENSOR, as_body(second))
    assert_fails(server.post("/generate", request()), f"{len(first)} tensors are left", 503)
    assert server.get("/health").status == 503
    server.ok(TENSOR, as_body(first))
    assert server.get("/health").status == 200
    assert_serves(server, new)


def test_sleep_and_wake(server, old, new, tuned):
    assert_serves(server, tuned[0], lora_path="a")
    pending = started(server)
    server.ok(SLEEP)
    server.ok("/continue_generation")
    assert_fails(server.post("/generate", request()), "asleep", 503)
    assert_fails(server.post(DISK, {"model_path": str(new)}), "asleep")
    server.ok(WAKE)
    assert_from(old, pending.finish().events[-1])
    assert_serves(server, tuned[0], lora_path="a")

    server.ok(SLEEP, {"tags": ["weights", "kv_cache", "cuda_graph"]})
    server.ok(WAKE, {"tags": ["weights"]})
    server.ok(DISK, {"model_path": str(new)})
    assert server.get("/server_info").json["asleep"] == ["kv_cache"]
    server.ok(WAKE, {"tags": ["kv_cache"]})
    assert_serves(server, new)


def test_the_example_trains_the_served_model(server, old, tmp_path):
    options = f"--url=http://127.0.0.1:{server.port}", "--steps=2", "--rate=0.01"
    command = [sys.executable, ROOT / "examples/trainer.py", old, *options, f"--save={tmp_path}"]
    done = subprocess.run(command, capture_output=True, text=True, timeout=PATIENCE)
    assert done.returncode == 0 and "with the weights step-1" in done.stdout, done.stderr
    assert not torch.allclose(tensors_in(tmp_path)[QUERY], tensors_in(old)[QUERY], atol=1e-3)
    assert assert_serves(server, tmp_path)["weight_version"] == "step-2"


def load(server, name, model):
    return server.ok("/load_lora_adapter", {"lora_name": name, "lora_path": model.folder})


def test_f16_adapters_share_no_kv(server, old, tuned):
    assert load(server, "b", tuned[1])["loaded_adapters"].keys() == {"a", "b"}
    for cached in (0, CACHED):
        assert_serves(server, old, cached)
        assert_serves(server, tuned[0], cached, lora_path="a")
        assert_serves(server, tuned[1], cached, lora_path="b")
    server.ok("/unload_lora_adapter", {"lora_name": "b"})
    load(server, "b", tuned[2])
    assert_serves(server, tuned[2], lora_path="b")
    server.ok("/unload_lora_adapter", {"lora_name": "b"})


def test_f16_embeddings_share_no_kv(server, old):
    table = tensors_in(old)["model.embed_tokens.weight"]
    for prompt in (PROMPT, PROMPT[::-1]):
        reply = server.ok("/generate", request(None, input_embeds=table[prompt].tolist()))
        assert_from(old, reply, prompt)
        assert reply["meta_info"]["cached_tokens"] == 0
    for prompt in (PROMPT, [0] * len(PROMPT)):
        reply = server.ok("/generate", request(prompt))
        assert_from(old, reply, prompt)
        assert reply["meta_info"]["cached_tokens"] == 0


def test_every_route_chooses_an_adapter(server, old, tuned):
    assert [model.id for model in server.client.models.list()] == [server.model, "a"]
    assert server.client.models.retrieve("a").parent == server.model
    batch = server.ok("/generate", request([PROMPT] * 3, lora_path=["a", None, "a"]))
    for reply, model in zip(batch, (tuned[0], old, tuned[0]), strict=True):
        assert_from(model, reply)
    more = GREEDY | {"max_tokens": 6, "return_token_ids": True}
    chat = {"messages": [{"role": "user", "content": "Hi"}]}
    chat_ids = server.ok("/tokenize", chat | {"model": "a"})["tokens"]
    expected = server.ok("/generate", request(chat_ids, lora_path="a"))["output_ids"]
    with torch.no_grad():
        hidden = tuned[0](torch.tensor([PROMPT]), output_hidden_states=True).hidden_states[-1]
    vector = pytest.approx(hidden[0, -1].tolist(), abs=1e-3)
    for choice in ({"model": "a"}, {"lora_path": "a"}, {"model": f"{server.model}:a"}):
        reply = server.ok("/v1/completions", more | choice | {"prompt": PROMPT})
        assert (reply["model"], reply["choices"][0]["token_ids"]) == ("a", batch[0]["output_ids"])
        reply = server.ok("/v1/chat/completions", more | choice | chat)
        assert reply["choices"][0]["token_ids"] == expected
        choice |= {"normalize": False}
        pooled = server.ok("/v1/embeddings", choice | {"input": PROMPT})["data"][0]
        assert pooled["embedding"] == vector
        assert server.ok("/encode", choice | {"input_ids": PROMPT})["embedding"] == vector
    assert_refused(server.post("/v1/completions", {"prompt": "Hi", "model": "z"}), "model", 404)
    assert_refused(server.post("/generate", request(lora_path="z")), "lora_path")


def test_an_adapter_outlives_its_name_until_its_requests_end(server, tuned):
    load(server, "b", tuned[1])
    server.ok("/pause_generation")
    queued = submitted(server, request(lora_path="b"))
    assert server.ok("/unload_lora_adapter", {"lora_name": "b"})["loaded_adapters"].keys() == {"a"}
    assert_refused(server.post("/generate", request(lora_path="b")), "lora_path")
    server.ok("/continue_generation")
    assert_from(tuned[1], queued.finish().json)


def test_bad_adapters_are_refused(server, tuned, tmp_path):
    tuned[1].save_pretrained(tmp_path)
    settings = json.loads((tmp_path / "adapter_config.json").read_text())
    (tmp_path / "adapter_config.json").write_text(json.dumps(settings | {"r": 5}))
    good = {"lora_name": "b", "lora_path": tuned[1].folder}
    for change, words in [
        ({"lora_path": str(tmp_path)}, "has the shape"),
        ({"lora_path": str(tmp_path / "none")}, "not a folder"),
        ({"lora_name": "a"}, "loaded already"),
        ({"lora_name": "default"}, "the base model"),
        ({"pinned": True}, "pinned"),
    ]:
        reply = server.post("/load_lora_adapter", good | change)
        assert_fails(reply, words)
        assert words in reply.json["error_message"] and [*reply.json["loaded_adapters"]] == ["a"]
    assert_fails(server.post("/unload_lora_adapter", {"lora_name": "b"}), "not a loaded adapter")
