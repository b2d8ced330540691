"""What requests can ask of the runner, against transformers. `-m gpu` repeats it under graphs."""

import numpy as np
import pytest
import torch
from msgspec.structs import replace
from transformers.generation import logits_process as sms

from framework.protocol import LogprobsRequest, Sampling, Submit
from framework.runner.sampling import reports
from framework.scheduler.step import Admission, Step
from tests.support.checkpoints import VOCABULARY
from tests.support.engine import (
    GREEDY,
    LocalEngine,
    assert_same_as,
    plan_for,
    random_prompts,
    reference_logprobs,
    reference_model,
)

PROMPT = random_prompts(150)[0]


@pytest.fixture(scope="module", params=["cpu", pytest.param("cuda", marks=pytest.mark.gpu)])
def built(request, checkpoints):
    limits = ("scheduler.max_batch_tokens=64", "scheduler.max_running=16", "cache.page_size=16")
    plan = plan_for(checkpoints("qwen3_moe"), f"device={request.param}", "dtype=float32", *limits)
    return LocalEngine(plan)


@pytest.fixture
def engine(built):
    built.restart()
    return built


@pytest.fixture
def reference(checkpoints):
    return reference_model(checkpoints("qwen3_moe"))


def test_f15_a_seed_gives_the_same_tokens_alone_in_a_batch_and_after_preemption(engine):
    def request(prompt, seed):
        return {"prompt": prompt, "max_tokens": 24, "sampling": Sampling(seed=seed)}

    seeded = request(PROMPT[:10], 11)
    others = [request(p, seed) for seed, p in enumerate(random_prompts(*range(2, 14), seed=1))]
    alone, reseeded = engine.run(seeded)[0], engine.run(request(PROMPT[:10], 11 + 2**32))[0]
    assert alone.tokens != reseeded.tokens
    assert engine.run(*others[:5], seeded, *others[5:])[5].tokens == alone.tokens
    engine.restart(cache=replace(engine.plan.cache, pool_tokens=48))
    assert engine.run(others[8], seeded)[1].tokens == alone.tokens
    assert engine.scheduler.stats().preemptions > 0


def test_f19_requests_that_overfill_the_pool_all_finish_as_they_would_alone(engine, reference):
    engine.restart(cache=replace(engine.plan.cache, pool_tokens=512))
    prompts = random_prompts(*[100] * 8, seed=2)
    results = engine.complete(prompts, 200)
    assert engine.scheduler.stats().preemptions > 0
    assert_same_as(reference, prompts, results)


def test_penalties_bias_and_min_tokens(engine, reference):
    sampling = replace(
        GREEDY,
        repetition_penalty=1.3,
        presence_penalty=-1.5,
        frequency_penalty=0.7,
        logit_bias={7: 3.0, 9: 100.0},
    )
    fields = {"max_tokens": 30, "min_tokens": 20, "stop_token_ids": (9,), "sampling": sampling}
    plain, result = engine.run({"prompt": PROMPT, "max_tokens": 30}, {"prompt": PROMPT, **fields})
    assert result.tokens[20:] == [9] and result.outputs[-1].finish == "stop"
    assert len(set(result.tokens)) < 20 and plain.tokens[:20] != result.tokens[:20]
    with torch.no_grad():
        logits = reference(torch.tensor([PROMPT + result.tokens])).logits[0, len(PROMPT) - 1 :]
    for count, token in enumerate(result.tokens[:20]):
        earlier, row = result.tokens[:count], logits[count : count + 1]
        row = sms.RepetitionPenaltyLogitsProcessor(1.3)(torch.tensor([PROMPT + earlier]), row)
        uses = torch.tensor(earlier, dtype=torch.long).bincount(minlength=VOCABULARY)
        row = row[0] + 1.5 * (uses > 0) - 0.7 * uses
        row[7], row[9] = row[7] + 3, -torch.inf
        assert token == row.argmax()


def test_each_logprobs_mode(engine, reference):
    sampling, modes = Sampling(temperature=0.5, top_k=4), ("raw", "temperature", "processed")
    requests = [LogprobsRequest(top=6, token_ids=(3, 5), mode=mode) for mode in modes]
    fields = {"prompt": PROMPT, "max_tokens": 1, "sampling": sampling}
    results = engine.run(*(fields | {"logprobs": asked} for asked in requests))
    raw = reference_logprobs(reference, PROMPT)[-1]
    kept = sms.TopKLogitsWarper(4)(None, raw[None])[0]
    for result, scores in zip(results, (raw, raw / 0.5, kept / 0.5), strict=True):
        expected, (entry,) = scores.log_softmax(0), result.logprobs
        assert entry.top_ids[:4] == expected.topk(4).indices.tolist()
        found = torch.tensor([entry.logprob, *entry.top_logprobs, *entry.requested])
        wanted = expected[[*result.tokens, *entry.top_ids, 3, 5]]
        torch.testing.assert_close(found, wanted, atol=1e-3, rtol=0)


def test_prompt_logprobs_are_computed_a_few_rows_at_a_time(engine, reference, monkeypatch):
    model, heights = engine.runner.model, []
    logits = model.logits
    monkeypatch.setattr(reports, "PROMPT_ROWS_AT_ONCE", 24)
    monkeypatch.setattr(model, "logits", lambda x: heights.append(len(x)) or logits(x))
    asked = LogprobsRequest(prompt_from=1)
    (result,) = engine.run({"prompt": PROMPT, "max_tokens": 0, "logprobs": asked})
    assert max(heights) == 24 and sum(heights) == len(PROMPT) - 1
    found = torch.tensor([entry.logprob for entry in result.first("prompt_logprobs")])
    expected = reference_logprobs(reference, PROMPT)[range(len(PROMPT) - 1), PROMPT[1:]]
    torch.testing.assert_close(found, expected, atol=1e-3, rtol=0)


def test_pooling_experts_and_given_embeddings(engine, reference):
    with torch.no_grad():
        output = reference.model(torch.tensor([PROMPT]), output_router_logits=True)
        embeddings = reference.model.embed_tokens(torch.tensor(PROMPT)).numpy().tobytes()
    given = {"prompt": [0] * len(PROMPT), "embeddings": embeddings, "max_tokens": 5}
    last, mean, routed, embedded = engine.run(
        {"prompt": PROMPT, "max_tokens": 0, "pooling": "last"},
        {"prompt": PROMPT, "max_tokens": 0, "pooling": "mean"},
        {"prompt": PROMPT, "max_tokens": 5, "return_experts": True},
        given,
    )
    hidden = output.last_hidden_state[0]
    for result, expected in ((last, hidden[-1]), (mean, hidden.mean(0))):
        torch.testing.assert_close(
            torch.tensor(result.first("pooled")), expected, atol=1e-3, rtol=0
        )
    chosen = torch.stack(output.router_logits, dim=1).topk(2).indices
    assert routed.first("experts")[: len(PROMPT)] == chosen.tolist()
    assert embedded.tokens == routed.tokens and embedded.first("cached_tokens") == 0
    (again,) = engine.run(given)
    assert again.tokens == routed.tokens and again.first("cached_tokens") == 144


def test_a_request_of_nan_fails_alone_and_leaves_its_pages_harmless(engine, reference):
    engine.restart(cache=replace(engine.plan.cache, pool_tokens=128))
    broken = np.full((60, 128), np.nan, np.float32).tobytes()
    asked, prompts = LogprobsRequest(), random_prompts(20, 90, seed=3)
    failed, beside = engine.run(
        {"prompt": [0] * 60, "embeddings": broken, "max_tokens": 5},
        {"prompt": prompts[0], "max_tokens": 8, "logprobs": asked},
    )
    assert failed.tokens == [] and failed.outputs[-1].finish == "error"
    assert_same_as(reference, prompts, [beside, *engine.complete(prompts[1:], 30)])


def test_a_mask_binds_its_own_row(engine, reference):
    request = Submit(id=0, prompt=PROMPT[:3], max_tokens=1, sampling=GREEDY)
    step = Step(
        rows=[0, 1],
        starts=[0, 0],
        counts=[3, 3],
        samples=[True, True],
        admissions=[Admission(row, request, []) for row in (0, 1)],
        page_grants=[(0, 0, 0, [1]), (1, 0, 0, [2])],
    )
    scores, allowed = reference_logprobs(reference, PROMPT[:3])[-1], [33, 200, VOCABULARY - 1]
    mask = sum(1 << token for token in allowed).to_bytes(VOCABULARY // 8, "little")
    engine.runner.forward(step)
    tokens = engine.runner.sample({1: mask}).wait().tokens
    assert tokens == [[scores.argmax()], [allowed[scores[allowed].argmax()]]]


def test_banned_runs_and_allowed_tokens_against_transformers(engine, reference):
    prompt, allowed = PROMPT[:9], np.arange(VOCABULARY) % 7 == 0
    sampling = replace(GREEDY, allowed=np.packbits(allowed, bitorder="little").tobytes())
    free = engine.run({"prompt": prompt, "max_tokens": 12, "sampling": sampling})[0].tokens
    banned = (tuple(free[1:4]), tuple(free[4:6]))
    request = {"prompt": prompt, "max_tokens": 12, "sampling": replace(sampling, banned=banned)}
    tokens = engine.run(request)[0].tokens
    ban = sms.NoBadWordsLogitsProcessor([list(run) for run in banned])
    rows = reference_logprobs(reference, prompt + tokens)[len(prompt) - 1 :]
    for count, token in enumerate(tokens):
        scores = ban(torch.tensor([prompt + tokens[:count]]), rows[count][None])[0]
        assert token == scores.masked_fill(~torch.from_numpy(allowed), -torch.inf).argmax()
    assert tokens != free


DEMANDING = [
    {"sampling": Sampling(seed=1, top_k=20, top_p=0.9, presence_penalty=0.5)},
    {"sampling": replace(GREEDY, logit_bias={7: 2.0}), "logprobs": LogprobsRequest(top=3)},
    {"logprobs": LogprobsRequest(top=2, token_ids=(1, 2))},
]


def test_no_request_takes_the_sampler_out_of_its_graphs(engine, monkeypatch):
    runner, called = engine.runner, []
    run, logits = runner.graphs.run, runner.model.logits
    monkeypatch.setattr(runner.graphs, "run", lambda *call: called.append(call) or run(*call))
    monkeypatch.setattr(runner.model, "logits", lambda *x: called.append("eager") or logits(*x))
    for fields in DEMANDING:
        engine.run({"prompt": PROMPT[:5], "max_tokens": 1} | fields)
    sampled = [call for call in called if call != "eager" and call[0] != runner.run_model]
    assert len({call[2] for call in sampled}) == len(DEMANDING)
    assert ("eager" in called) == (runner.device.type == "cpu")


def test_a_step_whose_records_overflow_gives_the_same_replies(engine):
    requests = [{"prompt": PROMPT[:5], "max_tokens": 4} | fields for fields in DEMANDING]
    expected = engine.run(*requests)
    # Its record and its results are larger than the room for all samples together.
    named = LogprobsRequest(token_ids=(3,) * 80_000)
    large = {"prompt": PROMPT[:4], "max_tokens": 2, "logprobs": named}
    engine.restart()
    *found, last = engine.run(*requests, large)
    assert [each.tokens for each in found] == [each.tokens for each in expected]
    for ours, theirs in zip(found[2].logprobs, expected[2].logprobs, strict=True):
        assert ours.top_ids == theirs.top_ids
        assert ours.requested == pytest.approx(theirs.requested, abs=1e-4)
    assert len(last.logprobs[1].requested) == 80_000 and len(set(last.logprobs[1].requested)) == 1
