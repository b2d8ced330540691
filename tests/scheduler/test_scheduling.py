import random

import pytest

from framework.protocol import Abort, LogprobsRequest, Submit
from framework.scheduler.step import Extras, StepResult
from tests.scheduler.paged_model import POISON, Rig, admitted, expected, score


def distinct(number, length):
    return range(100 * number, 100 * number + length)


def test_decodes_come_first_then_the_unfinished_prompt_then_new_ones():
    rig = Rig(budget=8)
    rig.submit(distinct(1, 3), 9)
    rig.submit(distinct(2, 15), 9)
    rig.turn()
    rig.submit(distinct(3, 9), 9, priority=-1)
    rig.turn(2)
    assert [(step.starts, step.counts, step.samples) for step in rig.model.steps] == [
        ([0, 0], [3, 5], [True, False]),
        ([3, 5], [1, 7], [True, False]),
        ([4, 12, 0], [1, 3, 4], [True, True, False]),
    ]
    rig.run()
    rig.check_replies()


def test_the_queue_is_served_by_priority_then_arrival():
    rig = Rig(rows=1)
    for number, priority in enumerate([0, 5, -1, 0, -1]):
        rig.submit(distinct(number, 3), 2, priority=priority)
    rig.run()
    assert admitted(rig) == [2, 4, 0, 3, 1]


def test_nothing_is_scheduled_past_max_tokens():
    rig = Rig()
    rig.submit([1, 2, 3], 4)
    rig.run()
    assert [step.counts for step in rig.model.steps] == [[3], [1], [1], [1]]
    rig.check_replies()


def test_a_stop_token_wastes_one_step_whose_token_is_dropped():
    first = expected(Submit(id=0, prompt=[1, 2, 3], max_tokens=1)).tokens[0]
    rig = Rig()
    rig.submit([1, 2, 3], 9, stop_token_ids=(first,))
    rig.turn(2)
    assert (rig.replies[0].finish, rig.stats.held_pages) == ("stop", 1)
    rig.run()
    assert (rig.replies[0].tokens, len(rig.model.steps)) == ([first], 2)


@pytest.mark.parametrize(
    ("max_tokens", "stops", "kept", "finish"), [(9, (5,), 2, "stop"), (3, (), 3, "length")]
)
def test_several_tokens_in_one_result_are_cut_at_the_end(max_tokens, stops, kept, finish):
    scheduler = Rig().scheduler
    scheduler.add(
        Submit(
            id=0,
            prompt=[1],
            max_tokens=max_tokens,
            stop_token_ids=stops,
            logprobs=LogprobsRequest(),
        )
    )
    tokens = [4, 5, 6, 7]
    scores = [score(token) for token in tokens]
    scheduler.retire(scheduler.schedule(), StepResult([tokens], {0: Extras(logprobs=scores)}))
    (output,) = scheduler.take_outputs()
    assert (output.tokens, output.logprobs, output.finish) == (tokens[:kept], scores[:kept], finish)
    assert scheduler.idle


def test_a_row_of_nan_fails_its_request_alone():
    rig = Rig()
    for prompt in [1, 2], [1, POISON], [3]:
        rig.submit(prompt, 6)
    rig.run()
    assert [rig.replies[number].finish for number in range(3)] == ["length", "error", "length"]
    rig.check_replies()


def test_f18_aborts_free_everything_in_every_phase():
    rig = Rig(rows=2, budget=8)
    decoding, prefilling, queued = (rig.submit(distinct(n, 4 + 60 * n), 90) for n in range(3))
    rig.turn(4)
    assert (rig.stats.running, rig.stats.queued) == (2, 1)
    rig.commands.append(Abort([decoding, prefilling, queued, 77, decoding]))
    rig.turn()
    assert rig.engine.idle and rig.stats.held_pages == 0
    assert [reply.finish for reply in rig.replies.values()] == ["abort"] * 3
    rig.check_replies()


def test_the_queue_keeps_its_order_through_many_aborts():
    rig = Rig(rows=1)
    for number in range(40):
        rig.submit([number], 1)
    rig.commands.append(Abort([number for number in reversed(range(40)) if number % 8 != 3]))
    rig.run()
    assert admitted(rig) == [3, 11, 19, 27, 35]


@pytest.mark.parametrize("reuse", [True, False])
def test_f19_a_full_pool_serves_everyone_as_if_alone(reuse):
    rig = Rig(pages=32, page_size=16, budget=256, reuse=reuse)
    too_long = rig.submit(range(600), 1)
    for number in range(8):
        rig.submit(distinct(10 + number, 100), 200)
    rig.run()
    assert rig.replies[too_long].finish == "error" and rig.stats.preemptions > 0
    del rig.requests[too_long]
    rig.check_replies()


def test_the_newest_request_of_the_worst_priority_is_preempted():
    rig = Rig(pages=8)
    for number, priority in enumerate([1, 1, 0]):
        rig.submit(distinct(number, 3), 12, priority=priority)
    rig.run()
    assert admitted(rig) == [2, 0, 1, 1]
    assert rig.stats.preemptions == 1
    rig.check_replies()


def test_no_one_is_preempted_while_pages_are_on_their_way_back():
    rig = Rig(pages=3)
    rig.submit(distinct(1, 4), 5)  # needs a second page after the first step
    rig.submit(distinct(2, 4), 1)
    rig.turn()
    rig.scheduler.pool._free.clear()  # the spare page is gone
    rig.scheduler.pool.total -= 1
    rig.run()
    assert rig.stats.preemptions == 0
    rig.check_replies()


@pytest.mark.parametrize(
    "fields",
    [{"logprobs": LogprobsRequest(prompt_from=3)}, {"pooling": "mean"}, {"return_experts": True}],
)
@pytest.mark.parametrize("reuse", [True, False])
@pytest.mark.parametrize("prompt_length", [8, 26])
def test_prompt_results_are_whole_after_preemption(fields, reuse, prompt_length):
    rig = Rig(pages=16, page_size=2, budget=3, reuse=reuse)
    rig.submit([9], 24)
    rig.submit(distinct(1, prompt_length), 32 - prompt_length, **fields)
    rig.run()
    admissions = [admission for step in rig.model.steps for admission in step.admissions]
    assert bool(admissions[2].generated) == (prompt_length == 8)  # else it was still prefilling
    rig.check_replies()


@pytest.mark.parametrize("seed", range(12))
def test_every_result_is_right_in_a_pool_that_thrashes(seed):
    draw = random.Random(seed)
    rig = Rig(24, 2, rows=5, budget=5, reuse=seed % 3 > 0, steps_in_flight=1 + seed // 4)
    for _ in range(40):
        prompt = [draw.randrange(2)] * draw.randrange(12) + draw.choices(range(9), k=9)
        rig.submit(
            prompt,
            draw.randrange(25),
            priority=draw.randrange(2),
            logprobs=LogprobsRequest(prompt_from=draw.choice([None, 1, 6])),
            pooling=draw.choice([None, "last", "mean"]),
            return_experts=draw.random() < 0.5,
        )
        rig.turn(draw.randrange(8))
    rig.run()
    assert rig.stats.preemptions >= 5
    rig.check_replies()
