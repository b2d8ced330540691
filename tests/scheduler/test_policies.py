"""What each eviction, write, queue and draft-length policy chooses."""

import pytest

from framework.control import Pause, Resume
from framework.planner.plan import SpeculationPlan
from framework.scheduler.draft_length import DraftLength
from tests.scheduler.paged_model import Rig, admitted

A, B, C, D = ([value] * 9 for value in range(4))  # two whole pages each, and one more token


def cached(rig, *prompts, **fields):
    """The cached tokens of the last prompt, when each runs after the one before."""
    for prompt in prompts:
        request = rig.submit(prompt, 1, **fields)
        rig.run()
    rig.check_replies()
    return rig.cached[request]


@pytest.mark.parametrize(("eviction", "kept"), [("lru", 0), ("lfu", 8)])
def test_lfu_keeps_a_favourite_through_a_scan(eviction, kept):
    assert cached(Rig(pages=7, cache={"eviction": eviction}), A, A, A, B, C, D, A) == kept


def test_an_old_favourite_leaves_in_the_end():
    scan = [[value] * 9 for value in range(10, 40)]
    assert cached(Rig(pages=7, cache={"eviction": "lfu"}), A, A, A, *scan, A) == 0


@pytest.mark.parametrize(
    ("policy", "after_one_use", "once", "twice"),
    [("write_through", 2, 8, 8), ("write_through_selective", 0, 0, 8), ("write_back", 0, 8, 8)],
)
def test_when_each_policy_writes(policy, after_one_use, once, twice):
    rig = Rig(pages=3, cache={"host_pages": 20, "write_policy": policy})
    cached(rig, A)
    assert rig.stats.host_cached_pages == after_one_use
    assert cached(rig, B, A) == once
    assert cached(rig, C, C, B, C) == twice == rig.stats.host_loaded_tokens - once * 2


def test_a_full_host_tier_keeps_the_start_of_a_prompt():
    assert (
        cached(
            Rig(pages=3, cache={"host_pages": 1, "write_policy": "write_back"}),
            A,
            [1] * 3,
            [1] * 3,
            A,
        )
        >= 4
    )


def test_f16_f17_neither_tier_serves_another_adapter_or_old_weights():
    rig = Rig(pages=3, cache={"host_pages": 20}, slots=1)
    assert [cached(rig, A, adapter=adapter) for adapter in (0, 1, 2, 1, 0)] == [0, 0, 0, 8, 8]
    running = rig.submit(B, 3)
    rig.turn(2)
    rig.control(Pause())
    rig.scheduler.invalidate()
    rig.control(Resume())
    rig.run()
    assert len(rig.replies[running].tokens) == 3
    assert [cached(rig, prompt) for prompt in (B, A)] == [0, 0]


def test_longest_prefix_goes_first_but_not_past_a_priority_and_not_for_ever():
    rig, long = Rig(pages=400, rows=1, order="longest_prefix"), [5] * 601
    cached(rig, long)
    cold, urgent = rig.submit(A, 1), rig.submit(B, 1, priority=-1)
    warm = [rig.submit(long, 1) for _ in range(6)]
    rig.run()
    assert admitted(rig)[1:] == [urgent, *warm[:3], cold, *warm[3:]]


def test_adapters_take_the_least_recently_used_slot_and_wait_for_one():
    rig = Rig(slots=2)
    for adapter in (1, 2, 1, 3, 1):
        cached(rig, A, adapter=adapter)
    assert [each.slot for step in rig.model.steps for each in step.admissions] == [0, 1, 0, 1, 0]
    for adapter in (1, 2, 3):
        rig.submit(B, 5, adapter=adapter)
    rig.turn(2)
    assert (rig.stats.running, rig.stats.queued) == (2, 1)
    rig.run()
    rig.check_replies()


def draft_length(draft_cost=0.08):
    costs = tuple(1 + 2**power / 400 for power in range(12))
    plan = SpeculationPlan(
        method="eagle3",
        tokens=4,
        adaptive=True,
        step_tokens=256,
        draft_cost=draft_cost,
        step_costs=costs,
    )
    return DraftLength(plan)


def test_the_draft_length_falls_to_zero_and_comes_back():
    length, chosen = draft_length(), []
    for _ in range(1000):
        chosen.append(length.choose(1, 1))
        if chosen[-1]:
            length.observe(0, 1)
    assert chosen[0] == 4 and 0 < sum(chosen[200:]) <= 800 / 64 + 1
    for _ in range(200):
        if drafted := length.choose(1, 1):
            length.observe(drafted, 0)
    assert drafted == 4


def test_a_little_luck_among_many_requests_does_not_keep_drafts_going():
    length, chosen = draft_length(), []
    for _ in range(300):
        chosen.append(length.choose(32, 32))
        if chosen[-1]:
            length.observe(3, 32)
    assert sum(chosen[44:]) <= 256 / 64 + 2


def test_the_draft_length_falls_with_the_load():
    length = draft_length()
    length.observe(400, 600)
    assert [length.choose(size, size) for size in (1, 64, 256)] == [2, 1, 0]
