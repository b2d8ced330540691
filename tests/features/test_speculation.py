"""Drafts change how many steps a reply takes, and nothing else."""

import functools
import itertools
import json
from collections import Counter
from pathlib import Path

import pytest
import torch
from msgspec.structs import replace
from safetensors.torch import load_file, save_file
from tokenizers import Tokenizer

from framework.engine.grammar import GrammarCompiler
from framework.errors import ConfigError, PartitaError
from framework.protocol import Grammar, LogprobsRequest, Sampling
from framework.runner.speculation.layer_drafter import LayerDrafter
from partita import LLM
from tests.features.drafts import Eagle, Eagle3, Mtp, NemotronMtp, QwenMtp, SparseMtp
from tests.parallel.serving import generate
from tests.support.checkpoints import VOCABULARY
from tests.support.engine import (
    LocalEngine,
    assert_same_as,
    plan_for,
    random_prompts,
    reference_logprobs,
    reference_model,
)
from tests.support.server import Server

PROMPTS, LENGTH = random_prompts(20, 20, 20, seed=7), 30
CASES = {
    "eagle": ("qwen3", Eagle),
    "eagle3": ("qwen3_moe", Eagle3),
    "mtp": ("deepseek_v3", Mtp),
    "mtp-glm": ("glm4_moe", Mtp),
    "mtp-dsa": ("glm_moe_dsa", SparseMtp),
    "mtp-qwen": ("qwen3_5_moe_text", QwenMtp),
    "mtp-nemotron": ("nemotron_h", NemotronMtp),
}


@torch.no_grad()
def continued(model):
    ids = torch.tensor(PROMPTS)
    for _ in range(LENGTH):
        ids = torch.cat((ids, model(ids).logits[:, -1:].argmax(-1)), dim=1)
    return ids.tolist()


@pytest.fixture(scope="session")
def drafted(checkpoints, tmp_path_factory):
    """drafted("eagle") is the model, a draft that has learnt its replies, and their overrides."""

    @functools.cache
    def case(name):
        family, kind = CASES[name]
        model = reference_model(checkpoints(family))
        draft = kind(model).learn(continued(model))
        paths = draft.save(checkpoints(family), tmp_path_factory.mktemp(name) / "draft")
        return model, draft, (*paths, f"speculative={name.partition('-')[0]}")

    return case


def start(*overrides):
    """The first override names the model."""
    path, *rest = overrides
    return LocalEngine(plan_for(path.partition("=")[2], "speculative.adaptive=false", *rest))


def longest_run(results):
    return max(len(output.tokens) for result in results for output in result.outputs)


@pytest.mark.parametrize("name", CASES)
def test_a_draft_layer_is_accepted_and_changes_no_token(drafted, where, name):
    model, _, overrides = drafted(name)
    engine = start(*overrides, *where)
    results = engine.complete(PROMPTS, LENGTH)
    assert_same_as(model, PROMPTS, results)
    stats = engine.scheduler.stats()
    assert longest_run(results) >= 4 and stats.accepted_tokens > 0.3 * stats.drafted_tokens
    assert stats.steps < 0.7 * LENGTH

    # From the prefix cache, among strangers whose drafts fail, chunked and preempted.
    prefix, *tails = random_prompts(270, 1, 9)
    prompts = [*(prefix + tail for tail in tails), *PROMPTS, [5]]
    assert_same_as(model, prompts, engine.complete(prompts, 12))
    engine.restart_with_room(3, 48)
    assert_same_as(model, PROMPTS, engine.complete(PROMPTS, LENGTH + 20))
    assert engine.scheduler.stats().preemptions > 0


@pytest.mark.parametrize("name", CASES)
def test_draft_logits_equal_the_plain_version(drafted, where, name, monkeypatch):
    _, draft, overrides = drafted(name)
    engine, passes = start(*overrides, *where, "cuda_graphs=false", "speculative.tokens=3"), []
    layer = type(engine.runner.hook(LayerDrafter).layer)
    original = layer.__call__

    def recorded(self, *arguments):
        logits, state = original(self, *arguments)
        passes.append((int(engine.runner.hook(LayerDrafter).verifier.lasts[0]), logits[0].cpu()))
        return logits, state

    monkeypatch.setattr(layer, "__call__", recorded)
    for prompt in (random_prompts(70)[0], PROMPTS[0]):  # chunked and rejected; then accepted
        passes.clear()
        tokens = prompt + engine.complete([prompt], 14)[0].tokens
        assert len(passes) >= 6
        for last, step in itertools.groupby(passes, key=lambda each: each[0]):
            found = torch.stack([logits for _, logits in step])
            expected = torch.stack([*draft.guesses(tokens[: last + 1], found.argmax(-1).tolist())])
            torch.testing.assert_close(found, expected, atol=1e-3, rtol=0)


FEW = Sampling(temperature=1.5, logit_bias=dict.fromkeys((7, 8, 9), 100.0))


def test_ngram_gives_the_plain_reply_whatever_a_request_asks(checkpoints, where):
    common = (f"model.path={checkpoints('gemma2')}", *where)
    cold = replace(FEW, temperature=0)
    requests = [
        {"sampling": cold},
        {"sampling": replace(FEW, seed=3, top_p=0.8), "logprobs": LogprobsRequest(top=2)},
        {"sampling": replace(cold, frequency_penalty=0.3, repetition_penalty=1.001)},
        {"sampling": replace(FEW, seed=4), "stop_token_ids": (9,), "min_tokens": 20},
        {"sampling": cold, "logprobs": LogprobsRequest(prompt_from=1), "pooling": "mean"},
        {},
    ]
    requests = [{"prompt": [7, 8, 9] * 9, "max_tokens": 40} | asked for asked in requests]
    engine = start(*common, "speculative=ngram")
    found, expected = engine.run(*requests), start(*common).run(*requests)
    assert [each.tokens for each in found] == [each.tokens for each in expected]
    for ours, theirs in zip(found, expected, strict=True):
        scores = [[entry.logprob for entry in each.logprobs] for each in (ours, theirs)]
        assert scores[0] == pytest.approx(scores[1], abs=1e-3)
    assert all(longest_run([each]) > 1 for each in found[:4])


@pytest.mark.parametrize("family", ["qwen3", "qwen3_next"])
def test_drafts_under_a_grammar_give_the_plain_reply(checkpoints, where, family):
    path = checkpoints(family)
    grammars = GrammarCompiler(lambda: (path / "tokenizer.json", VOCABULARY))
    quoted = Tokenizer.from_file(str(path / "tokenizer.json")).encode("abcd=12;" * 3).ids
    asked = LogprobsRequest(top=2, mode="processed")
    schema = {"type": "array", "items": {"enum": ["yes", "no"]}, "minItems": 6, "maxItems": 6}
    requests = [
        {"grammar": Grammar("regex", "(abcd=[12]{2};){4}"), "logprobs": asked},
        {"grammar": Grammar("regex", "(abc[d-e]=1[23];)+"), "stop_token_ids": (1,)},
        {"grammar": Grammar("json_schema", json.dumps(schema))},
        {"grammar": Grammar("lark", 'start: run "!"\nrun[max_tokens=14]: /(abcd=12;)+/')},
        {},
    ]
    requests = [
        {"prompt": quoted, "max_tokens": 48, "sampling": Sampling(seed=seed)} | fields
        for seed, fields in enumerate(requests)
    ]
    replies = []
    for method in ("none", "ngram"):
        plan = plan_for(path, *where, f"speculative={method}", "speculative.adaptive=false")
        replies.append(LocalEngine(plan, grammars=grammars).run(*requests))
    for plain, drafted in zip(*replies, strict=True):
        assert drafted.tokens == plain.tokens
        assert drafted.outputs[-1].finish == plain.outputs[-1].finish != "error"
        scores = [[entry.logprob for entry in each.logprobs] for each in (plain, drafted)]
        assert scores[0] == pytest.approx(scores[1], abs=1e-3)
    assert replies[1][0].outputs[-1].finish == "stop"
    assert all(longest_run([each]) > 2 for each in replies[1][:4])


def test_sampled_replies_have_the_models_distribution(checkpoints):
    path, prompt, count = checkpoints("llama"), [7, 8, 9, 9, 7, 8], 1500
    engine = start(f"model.path={path}", "speculative=ngram", "speculative.tokens=2")
    requests = (
        {"prompt": prompt, "max_tokens": 4, "sampling": replace(FEW, seed=s)} for s in range(count)
    )
    seen = Counter(tuple(result.tokens) for result in engine.run(*requests))
    stats = engine.scheduler.stats()
    assert 0.1 < stats.accepted_tokens / stats.drafted_tokens < 0.9
    observed, expected = [], []
    for reply in itertools.product((7, 8, 9), repeat=4):
        rows = reference_logprobs(reference_model(path), [*prompt, *reply[:-1]])[-4:, 7:10]
        chances = (rows / FEW.temperature).softmax(-1)[range(4), [token - 7 for token in reply]]
        observed.append(seen[reply])
        expected.append(count * float(chances.prod()))
    observed, expected = torch.tensor(observed), torch.tensor(expected)
    often = expected >= 5
    cells = [torch.cat((x[often], x[~often].sum()[None])) for x in (observed, expected)]
    chi_squared = ((cells[0] - cells[1]) ** 2 / cells[1]).sum()
    assert torch.special.gammaincc(often.sum() / 2, chi_squared / 2) > 0.01


def test_f24_limits_inside_an_accepted_run(drafted):
    _, _, overrides = drafted("eagle")
    engine, prompt = start(*overrides), PROMPTS[0]
    [whole] = engine.run({"prompt": prompt, "max_tokens": LENGTH})
    assert len(whole.outputs[1].tokens) > 2
    for limit in range(1, 7):
        [cut] = engine.run({"prompt": prompt, "max_tokens": limit})
        assert (cut.tokens, cut.outputs[-1].finish) == (whole.tokens[:limit], "length")
        stop = whole.tokens[limit - 1]
        [cut] = engine.run({"prompt": prompt, "max_tokens": LENGTH, "stop_token_ids": (stop,)})
        assert cut.tokens == whole.tokens[: whole.tokens.index(stop) + 1]
        assert cut.outputs[-1].finish == "stop"
    # Rejected drafts left nothing in the pages that a longer prompt now finds.
    longer = [prompt + whole.tokens + [5]]
    results = engine.complete(longer, 3)
    assert results[0].first("cached_tokens") == 48
    assert_same_as(drafted("eagle")[0], longer, results)


def replies(overrides, *extra):
    with LLM(*overrides, "cache.pool_tokens=2048", *extra) as llm:
        greedy = {"temperature": 0, "max_tokens": LENGTH}
        results = llm.generate(PROMPTS, ignore_eos=True, **greedy)
        stop = results[0].text[2:4]
        results += llm.generate(PROMPTS[0], stop=[stop], ignore_eos=True, **greedy)
        results += llm.generate(PROMPTS[:2], regex="[0-9]{3}", **greedy)
    return [(each.text, each.token_ids, each.finish_reason) for each in results]


@pytest.mark.parametrize(
    ("name", "mode"), [("eagle3", "tensor"), pytest.param("mtp", "expert", marks=pytest.mark.slow)]
)
def test_f24_stops_and_grammars_with_two_ranks_and_a_host_tier(drafted, where, name, mode):
    overrides = drafted(name)[2]
    ranks = ("tp=2", f"parallel={mode}", "parallel.share_device=true")
    tiers = ("cache=hierarchical", "cache.host_gb=0.01")
    assert replies(overrides, *where, *ranks, *tiers) == replies(overrides[:1], "device=cpu")


@pytest.mark.parametrize("name", ["mtp", pytest.param("eagle3", marks=pytest.mark.slow)])
def test_drafts_under_dp_attention(drafted, where, name):
    """One rank is idle; then both draft, beside prefills and a grammar, and end at other times."""
    model, _, overrides = drafted(name)
    ranks = ("tp=2", "parallel=dp_attention", "parallel.share_device=true", "cache=none")
    prompts = [*PROMPTS, *random_prompts(150, 1)]
    steady = ("cache.pool_tokens=2048", "speculative.adaptive=false")
    with Server(*overrides, *where, *ranks, *steady) as server:
        alone = generate(server.ready(), prompts[:1], LENGTH)
        digits = server.send(
            "/v1/completions", {"prompt": "1212", "regex": "(12){40}", "max_tokens": 99}
        )
        together = generate(server, prompts, LENGTH)
        assert digits.finish().json["choices"][0]["text"] == "12" * 40
        accepted = server.metrics()["accepted_tokens_total"]
    assert accepted > 1.5 * LENGTH
    for prompt, ((tokens, _), logprobs) in zip(
        prompts[:1] + prompts, alone + together, strict=True
    ):
        expected = reference_logprobs(model, prompt + tokens[:-1])[len(prompt) - 1 :]
        assert tokens == expected.argmax(-1).tolist()
        assert logprobs[-LENGTH:] == pytest.approx(expected.amax(-1).tolist(), abs=1e-3)


def test_f39_a_draft_in_the_format_of_the_speculators_library(drafted, tmp_path):
    model, _, (path, draft, method) = drafted("eagle3")
    folder = Path(draft.partition("=")[2])
    layer = json.loads((folder / "config.json").read_text())
    own = {key: layer.pop(key) for key in ("draft_vocab_size", "eagle_aux_hidden_state_layer_ids")}
    own |= {"speculators_model_type": "eagle3", "transformer_layer_config": layer}
    (tmp_path / "config.json").write_text(json.dumps(own))
    tensors = load_file(folder / "model.safetensors")
    renamed = {name.replace("midlayer", "layers.0"): tensor for name, tensor in tensors.items()}
    save_file(renamed, tmp_path / "model.safetensors")
    results = start(path, f"speculative.path={tmp_path}", method).complete(PROMPTS, LENGTH)
    assert_same_as(model, PROMPTS, results)
    assert longest_run(results) > 2


def test_a_draft_that_is_planned_before_its_weights_arrive(drafted, monkeypatch):
    """The planner sees no tensors of a hub draft on its first start."""
    monkeypatch.setattr("framework.planner.speculation.stored_tensors", lambda folder: {})
    model, _, overrides = drafted("eagle")
    assert_same_as(model, PROMPTS, start(*overrides).complete(PROMPTS, 6))


def test_a_quantised_model_drafts_with_its_own_layer(drafted, where):
    overrides = (*drafted("mtp")[2], *where, "quant=w8a8_int8")
    engine = start(*overrides)
    assert longest_run(engine.complete(PROMPTS, LENGTH)) > 2
    assert engine.runner.hook(LayerDrafter).layer.feed_forward.encoding == "int8"


@pytest.mark.parametrize(
    ("overrides", "cause"),
    [
        ("speculative=mtp", "no prediction layer; use speculative=ngram"),
        ("speculative=eagle", "needs speculative.path"),
        ("speculative=ngram speculative.path=.", "reads no speculative.path"),
        ("speculative=eagle speculative.path=/absent", "speculative.path=/absent is neither"),
        ("speculative=ngram pp=2", "use pp=1"),
        ("speculative=ngram cache.page_size=4", "use cache.page_size=16"),
        ("speculative=ngram scheduler.max_batch_tokens=32", "max_batch_tokens=36 or more"),
        ("speculative=ngram speculative.tokens=0", "speculative.tokens"),
    ],
)
def test_refusals(checkpoints, overrides, cause):
    with pytest.raises(ConfigError, match=cause):
        plan_for(checkpoints("qwen3_moe"), *overrides.split())


def test_a_draft_of_another_kind_or_model_is_refused(drafted, checkpoints):
    eagle, third = (drafted(name)[2][1] for name in ("eagle", "eagle3"))
    for family, overrides, cause in [
        ("qwen3", (third, "speculative=eagle"), "use speculative=eagle3"),
        ("qwen3", (eagle, "speculative=eagle3"), "the draft's config.json"),
        ("qwen2", (eagle, "speculative=eagle"), "hidden_size=128; it must be 192"),
    ]:
        with pytest.raises(ConfigError, match=cause):
            plan_for(checkpoints(family), *overrides)
    with pytest.raises(PartitaError, match=r"lacks .*model\.layers\.3\."):
        start(
            f"model.path={checkpoints('deepseek_v3')}",
            "speculative=mtp",
            "model.config_overrides.num_nextn_predict_layers=1",
        )
