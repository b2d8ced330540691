import pytest

from framework.config.compose import compose
from framework.measure.clients import Timing
from framework.measure.figures import search_rates, summarize

TIMINGS = [
    Timing("", sent=0, first=0.1, done=1.1, prompt_tokens=10, output_tokens=11),
    Timing("", sent=0, first=0.5, done=1.5, prompt_tokens=10, output_tokens=21),
    Timing("", sent=1, first=1.2, done=4.0, prompt_tokens=20, output_tokens=15),
    Timing("", sent=1, first=1.1, done=1.1, prompt_tokens=40, output_tokens=1),
]


def slo(*overrides):
    return compose([f"slo.{each}" for each in overrides]).slo


def test_throughput_and_latency():
    load = summarize(TIMINGS, None, slo())
    assert (load.output_tok_s, load.prompt_tok_s, load.requests_s) == (12, 20, 1)
    assert load.ttft_ms.p50 == pytest.approx(150)
    assert load.tpot_ms.p50 == pytest.approx(100)  # of 100, 50 and 200; one token has no pace
    assert load.meets_slo and load.goodput_tok_s == 12


def test_goodput_counts_only_requests_within_both_limits():
    limits = "ttft_ms=300", "tpot_ms=150"
    load = summarize(TIMINGS, None, slo(*limits))
    assert (load.goodput_tok_s, load.within_slo, load.meets_slo) == (3, 0.5, False)
    assert summarize(TIMINGS, None, slo(*limits, "percentile=50")).meets_slo


def test_a_failed_request_adds_no_tokens_and_misses_the_target():
    failed = Timing("", sent=0, done=0.01, output_tokens=99, error="503: full")
    load = summarize([*TIMINGS, failed], None, slo("percentile=50"))
    assert (load.failed, load.first_error, load.output_tok_s) == (1, "503: full", 12)
    assert not load.meets_slo


@pytest.mark.parametrize(("limit", "low", "high"), [(37, 37 / 1.1, 37), (500, 100, 100), (1, 0, 0)])
def test_the_search_finds_the_highest_rate_within_a_tenth(limit, low, high):
    met, missed = (summarize(TIMINGS, None, slo(f"ttft_ms={ms}")) for ms in (1000, 1))
    loads = search_rates(lambda rate: met if rate <= limit else missed, 100)
    assert low <= max((rate for rate in loads if loads[rate].meets_slo), default=0) <= high
    assert len(loads) <= 8
