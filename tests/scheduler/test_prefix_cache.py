from array import array

import pytest

from framework.protocol import LogprobsRequest
from tests.scheduler.paged_model import Rig

PROMPT = list(range(10, 28))  # four pages and a half


def cached_tokens(rig, prompt, max_tokens=1, **fields):
    request = rig.submit(prompt, max_tokens, **fields)
    rig.run()
    rig.check_replies()
    return rig.cached[request]


@pytest.mark.parametrize(
    ("prompt", "fields", "hit"),
    [
        (PROMPT, {}, 16),
        (PROMPT[:16], {}, 12),  # one token must be left to compute
        ([*PROMPT[:9], 0, *PROMPT[10:]], {}, 8),
        (PROMPT[4:], {}, 0),
        (PROMPT, {"cache_salt": "tenant"}, 0),
        (PROMPT, {"logprobs": LogprobsRequest()}, 16),
        (PROMPT, {"logprobs": LogprobsRequest(prompt_from=9)}, 8),
        (PROMPT, {"logprobs": LogprobsRequest(prompt_from=8)}, 4),
        (PROMPT, {"pooling": "last"}, 16),
        (PROMPT, {"pooling": "mean"}, 0),
        (PROMPT, {"return_experts": True}, 0),
    ],
)
def test_how_far_a_hit_reaches(prompt, fields, hit):
    rig = Rig()
    assert cached_tokens(rig, PROMPT) == 0
    assert cached_tokens(rig, prompt, **fields) == hit


def test_cache_none_keeps_nothing():
    rig = Rig(reuse=False)
    assert [cached_tokens(rig, PROMPT) for _ in range(2)] == [0, 0]
    assert rig.stats.cached_pages == 0


def test_f16_embeddings_are_keyed_by_content_and_never_as_tokens():
    rig, zeros = Rig(), [0] * len(PROMPT)
    first, second = array("i", PROMPT).tobytes(), array("i", PROMPT[::-1]).tobytes()
    assert cached_tokens(rig, zeros, embeddings=first) == 0
    assert cached_tokens(rig, zeros, embeddings=second) == 0
    assert cached_tokens(rig, zeros) == cached_tokens(rig, PROMPT) == 0
    assert cached_tokens(rig, zeros, embeddings=first) == 16


def test_requests_that_arrive_together_compute_their_prefix_once():
    rig = Rig()
    for _ in range(4):
        rig.submit(PROMPT, 3)
    rig.run()
    assert rig.model.steps[0].counts == [18, 2, 2, 2]
    assert (rig.stats.computed_prompt_tokens, rig.stats.cached_prompt_tokens) == (24, 48)
    rig.check_replies()


def test_the_next_turn_of_a_chat_reuses_the_reply():
    rig = Rig()
    cached_tokens(rig, PROMPT, 10)
    # The reply's last token was never computed, so the seventh page is not whole.
    assert cached_tokens(rig, PROMPT + rig.replies[0].tokens + [1, 2]) == 24


def test_eviction_takes_the_tail_of_the_least_recently_used_prefix():
    rig = Rig(pages=8)
    old, reused, new = (list(range(start, start + 13)) for start in (100, 200, 300))
    for prompt in reused, old, reused, new:
        cached_tokens(rig, prompt)
    assert cached_tokens(rig, reused) == 12
    assert cached_tokens(rig, old) == 4


@pytest.mark.parametrize("fields", [{}, {"logprobs": LogprobsRequest(prompt_from=1)}])
def test_a_request_as_long_as_the_pool_finishes_beside_its_own_cached_copy(fields):
    rig = Rig(pages=6)
    for _ in range(2):
        cached_tokens(rig, PROMPT[:16], 8, **fields)
    assert rig.stats.preemptions == 0


def test_a_lost_page_is_reported_when_the_engine_goes_idle():
    rig = Rig()
    rig.scheduler.pool._free.pop()
    with pytest.raises(RuntimeError, match="unaccounted"):
        cached_tokens(rig, PROMPT)
