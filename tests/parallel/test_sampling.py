"""Ranks that split the vocabulary each sample some of the rows."""

import numpy as np
import pytest
from msgspec.structs import replace

from framework.protocol import LogprobsRequest, Sampling
from partita import LLM
from tests.parallel.threads import on_every_rank
from tests.support.checkpoints import write_checkpoint
from tests.support.engine import LocalEngine, plan_for, random_prompts

VOCABULARY = 2051  # two ranks do not divide it, and a block of the sampler lies on both


@pytest.fixture(scope="module")
def path(tmp_path_factory):
    return write_checkpoint("qwen3", tmp_path_factory.mktemp("model"), vocab_size=VOCABULARY)


def test_ranks_draw_what_one_would_without_gathering_all_logits(path):
    allowed = np.packbits(np.arange(2080) % 3 == 0, bitorder="little").tobytes()
    kinds = [
        Sampling(),
        Sampling(temperature=0, repetition_penalty=1.5),
        Sampling(top_k=20, top_p=0.9, presence_penalty=0.5, logit_bias={VOCABULARY - 1: 3.0}),
        Sampling(min_p=0.05, allowed=allowed),
    ]
    requests = [
        {"prompt": prompt, "max_tokens": 8, "sampling": replace(sampling, seed=seed)}
        for seed, (prompt, sampling) in enumerate(
            zip(random_prompts(3, 9, 5, 7), kinds, strict=True)
        )
    ]
    scored = [requests[0] | {"logprobs": LogprobsRequest(top=2)}, *requests[1:]]

    def work(engine):
        group, widths = engine.runner.model.context.group, []
        gather, found = group.all_gather, []
        group.all_gather = lambda x: widths.append(x.shape[-1]) or gather(x)
        for batch in (requests, requests[1:], scored):
            widths.clear()
            found.append(([result.tokens for result in engine.run(*batch)], set(widths)))
        return found

    tokens = [result.tokens for result in LocalEngine(plan_for(path)).run(*requests)]
    expected = [(tokens, {2}), (tokens[1:], {1026}), (tokens, {1026})]
    assert on_every_rank(work, path, "tp=2") == [expected] * 2


@pytest.mark.gpu
def test_divided_rows_in_graphs_draw_what_one_rank_does(path):
    limits = ("cache.pool_tokens=2048", "scheduler.max_batch_tokens=32", "scheduler.max_running=8")
    options = {"max_tokens": 8, "seed": 3, "temperature": 1, "ignore_eos": True}
    filtered, prompts, found = (
        {"top_k": 20, "presence_penalty": 0.5},
        random_prompts(*range(2, 8)),
        [],
    )
    for where in (["device=cpu"], ["device=cuda", "tp=2", "parallel.share_device=true"]):
        with LLM(f"model.path={path}", "dtype=float32", *limits, *where) as llm:
            results = llm.generate(prompts, **options) + llm.generate(prompts, **options | filtered)
        found.append([result.token_ids for result in results])
    assert found[1] == found[0]
