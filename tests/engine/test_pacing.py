"""The loop against a made-up clock, and a device that takes a given time for each step."""

from types import SimpleNamespace

import pytest

from framework.engine import pacing
from tests.scheduler.paged_model import Rig


class Timeline:
    def __init__(self, monkeypatch, step_seconds, host_seconds=0.0005, **options):
        self.now = self.busy_until = self.idle = 0.0
        self.step_seconds, self.rig, self.pauses = step_seconds, Rig(**options), []
        monkeypatch.setattr(pacing, "time", self)
        sample = self.rig.model.sample

        def launch(masks):
            self.now += host_seconds
            self.idle += max(0.0, self.now - self.busy_until) * bool(self.busy_until)
            done = self.busy_until = max(self.now, self.busy_until) + self.step_seconds
            pending = sample(masks)

            def wait():
                self.now = max(self.now, done)
                return pending.wait()

            return SimpleNamespace(wait=wait)

        self.rig.model.sample = launch

    def monotonic(self):
        return self.now

    def sleep(self, seconds):
        self.pauses.append(seconds)
        self.now += seconds


@pytest.mark.parametrize(("step", "pause"), [(0.0085, 0.004), (0.09, 0.005)])
def test_a_step_is_scheduled_late_and_the_device_never_waits(monkeypatch, step, pause):
    timeline = Timeline(monkeypatch, step)
    timeline.rig.submit([1], 20)
    timeline.rig.run()
    timeline.rig.check_replies()
    assert timeline.pauses[1:] == pytest.approx([pause] * 15) and timeline.idle == 0


@pytest.mark.parametrize(
    "options",
    [{"step_seconds": 0.002}, {"host_seconds": 0.009}, {"steps_in_flight": 1}],
    ids=["short steps", "a busy host", "no overlap"],
)
def test_there_is_no_pause_without_time_to_spare(monkeypatch, options):
    timeline = Timeline(monkeypatch, **{"step_seconds": 0.01} | options)
    timeline.rig.submit([1], 20)
    timeline.rig.run()
    assert timeline.pauses == []


def test_steps_that_turn_short_lose_one_pause_at_most(monkeypatch):
    timeline = Timeline(monkeypatch, 0.09)
    timeline.rig.submit([1], 20)
    timeline.rig.turn(8)
    timeline.step_seconds = 0.001
    timeline.rig.run()
    assert 0 < timeline.idle <= pacing.LONGEST_PAUSE


def test_a_request_to_an_idle_engine_is_not_paced_by_earlier_ones(monkeypatch):
    timeline = Timeline(monkeypatch, 0.09)
    timeline.rig.submit([1], 20)
    timeline.rig.run()
    timeline.pauses.clear()
    timeline.rig.submit([2], 2)
    timeline.rig.run()
    assert timeline.pauses == []
