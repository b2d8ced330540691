from framework.control import FlushCache, Pause, Resume, StartProfile, StopProfile
from framework.protocol import Abort, Grammar, Progress, Reply
from tests.scheduler.paged_model import Rig


def test_the_next_step_is_launched_before_the_last_is_awaited():
    rig = Rig()
    rig.submit([1, 2], 3)
    rig.run()
    launch = ["forward", "sample"]
    assert rig.model.calls == [*launch, *launch, "wait", *launch, "wait", "wait"]
    assert [len(event.outputs) for event in rig.events] == [1, 1, 1]


def test_with_one_step_in_flight_a_token_is_sent_in_the_turn_that_made_it():
    rig = Rig(steps_in_flight=1)
    rig.submit([1, 2], 3)
    rig.turn()
    assert len(rig.replies[0].tokens) == 1


def test_an_idle_engine_waits_on_the_channel_and_a_busy_one_does_not():
    rig, timeouts = Rig(heartbeat_seconds=3600), []
    receive = rig.receive
    rig.receive = lambda timeout: timeouts.append(timeout) or receive(timeout)
    rig.turn(2)
    assert len(rig.events) == 1 and timeouts[-1] > 3000
    rig.submit([1], 5)
    rig.turn(2)
    assert timeouts[-1] == 0


def test_heartbeats_go_on_while_paused():
    rig = Rig(heartbeat_seconds=0)
    rig.submit([1], 5)
    rig.control(Pause())
    rig.events.clear()
    rig.turn(3)
    assert [(event.outputs, event.stats.queued) for event in rig.events] == [([], 1)] * 3


def test_pause_retires_what_is_in_flight_and_holds_the_rest_in_place():
    rig = Rig()
    rig.submit([1, 2], 9)
    rig.turn(3)
    assert rig.control(Pause()) is None
    reply_at = [type(event) for event in rig.events].index(Reply)
    assert rig.events[reply_at - 1].stats.steps == 3

    rig.submit([3, 4], 9)
    rig.commands.append(Abort([rig.submit([5], 9)]))
    rig.turn(5)
    assert len(rig.model.steps) == 3 and rig.replies[2].finish == "abort"
    assert (rig.stats.running, rig.stats.queued) == (1, 1)

    assert rig.control(Resume()) is None
    rig.run()
    rig.check_replies()
    assert rig.stats.computed_prompt_tokens == 4


def test_flush_is_refused_while_busy_and_empties_the_cache_when_idle():
    rig = Rig()
    rig.submit(range(9), 9)
    assert "running or queued" in rig.control(FlushCache())
    rig.run()
    assert rig.stats.cached_pages == 4
    assert rig.control(FlushCache()) is None
    assert rig.stats.cached_pages == 0
    again = rig.submit(range(9), 1)
    rig.run()
    assert rig.cached[again] == 0


def test_flush_is_not_refused_for_the_step_that_a_stop_token_wasted():
    rig = Rig()
    rig.submit([1], 9, stop_token_ids=tuple(range(7)))
    rig.turn(2)
    assert rig.replies[0].finish == "stop" and rig.model.in_flight
    assert rig.control(FlushCache()) is None


def test_a_profilers_error_is_a_refusal():
    rig = Rig()
    assert rig.control(StopProfile()) == "no profile is running"
    assert rig.control(StartProfile("traces")) is None
    assert rig.model.profile == "traces"
    assert rig.control(StopProfile()) is None


def test_a_grammar_is_never_ignored():
    rig = Rig()
    rig.submit([1], 9, grammar=Grammar("regex", "a"))
    rig.run()
    assert rig.replies[0].finish == "error" and not rig.model.steps
    assert all(isinstance(event, Progress) for event in rig.events)
