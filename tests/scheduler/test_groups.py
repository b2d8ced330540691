"""What windows and states hold, and where their prefix hits end."""

import pytest

from framework.planner.plan import CacheGroupPlan
from tests.scheduler.paged_model import Rig

FULL, WINDOW = CacheGroupPlan(), CacheGroupPlan("window", 1, window=16)
STATE = CacheGroupPlan("state", 5)
TEXT = [number * 7919 % 251 for number in range(2000)]


def converse(rig, prompt, max_tokens):
    number = rig.submit(prompt, max_tokens)
    rig.run()
    rig.check_replies()
    return [*prompt, *rig.replies[number].tokens], rig.cached[number]


def test_a_window_lets_a_request_outgrow_the_pool():
    rig = Rig(pages=14, groups=(WINDOW,))
    number, held = rig.submit(TEXT[:1000], 200), []
    while number not in rig.replies or not rig.replies[number].finish:
        rig.turn()
        held += [rig.scheduler.stats().held_pages] * (number in rig.replies)
    rig.check_replies()
    assert max(held[1:]) <= 16 // 4 + 2 and rig.stats.preemptions == 0


@pytest.mark.parametrize("groups", [(WINDOW,), (FULL, WINDOW), (FULL, STATE), (STATE,)])
def test_the_next_turn_hits_to_the_last_page_of_the_reply(groups):
    rig = Rig(groups=groups)
    history, _ = converse(rig, TEXT[:50], 41)
    assert converse(rig, history + TEXT[:9], 3)[1] == 88
    assert converse(rig, TEXT[:50], 3)[1] == 48


def test_a_window_that_was_evicted_shortens_the_hit_of_every_group():
    rig = Rig(pages=24, budget=8, groups=(FULL, WINDOW))  # 48 pages, for 36 blocks of each
    converse(rig, TEXT[:144], 1)
    assert converse(rig, [*TEXT[:144], 1], 1)[1] == 144
    assert converse(rig, [*TEXT[:40], 1], 1)[1] == 0


def test_a_long_reply_leaves_one_snapshot():
    rig = Rig(groups=(FULL, STATE))
    converse(rig, TEXT[:14], 100)
    assert len(rig.scheduler.pool.blocks[1]) == 2  # and the prompt's


def test_prompts_that_arrive_together_share_a_state():
    rig = Rig(budget=200, groups=(FULL, STATE))
    same = [rig.submit(TEXT[:30], 2) for _ in range(3)]
    branching = [rig.submit(TEXT[100:120] + [tail] * 9, 2) for tail in range(4)]
    rig.run()
    rig.check_replies()
    assert [rig.cached[number] for number in same] == [0, 28, 28]
    assert [rig.cached[number] for number in branching] == [0, 0, 20, 20]


def test_prompts_that_halt_for_snapshots_still_share_a_step():
    rig = Rig(budget=200, groups=(FULL, STATE))
    for first in range(4):
        rig.submit(TEXT[first : first + 14], 1)
    rig.run()
    assert [step.counts for step in rig.model.steps] == [[12] * 4, [2] * 4]


def test_a_prompt_does_not_halt_to_save_only_a_page_or_two():
    rig = Rig(groups=(FULL, STATE))
    for prompt in (TEXT[:11], TEXT[100:121], TEXT[100:131]):
        converse(rig, prompt, 1)
    assert [step.counts for step in rig.model.steps] == [[11], [20], [1], [11]]


@pytest.mark.parametrize("policy", ["write_through", "write_back"])
def test_every_kind_of_block_comes_back_from_the_host(policy):
    cache = {"host_pages": 400, "write_policy": policy}
    rig = Rig(pages=20, cache=cache, groups=(FULL, WINDOW, STATE))
    history, _ = converse(rig, TEXT[:30], 9)
    for first in (100, 200, 300):
        converse(rig, TEXT[first : first + 50], 1)
    assert converse(rig, [*history, 1], 2)[1] == rig.stats.host_loaded_tokens == 36
