"""From the timings of requests to throughput, latency and goodput."""

import math
from collections.abc import Callable, Sequence

import numpy as np

from framework.config.measuring import SloConfig
from framework.measure.clients import Timing
from framework.measure.results import Load, Percentiles

MOST_HALVINGS = 4  # each one doubles the time that a pass takes
RATE_PRECISION = 1.1


def summarize(timings: Sequence[Timing], rate: float | None, slo: SloConfig) -> Load:
    """A failed request adds no tokens, and counts as outside the target."""
    seconds = max(each.done for each in timings) - min(each.sent for each in timings)
    served = [each for each in timings if each.error is None]
    good = [each for each in served if _is_within(each, slo)]
    needed = slo.percentile if slo.limits_latency else 100
    later = [_tpot(each) for each in served if each.output_tokens > 1]
    return Load(
        rate=rate,
        requests=len(timings),
        failed=len(timings) - len(served),
        seconds=seconds,
        requests_s=len(served) / seconds,
        output_tok_s=sum(each.output_tokens for each in served) / seconds,
        prompt_tok_s=sum(each.prompt_tokens for each in served) / seconds,
        goodput_tok_s=sum(each.output_tokens for each in good) / seconds,
        within_slo=len(good) / len(timings),
        meets_slo=100 * len(good) >= needed * len(timings),
        ttft_ms=_percentiles([each.first - each.sent for each in served]),
        tpot_ms=_percentiles(later) if later else None,
        latency_ms=_percentiles([each.done - each.sent for each in served]),
        first_error=next((each.error for each in timings if each.error), None),
    )


def search_rates(measure: Callable[[float], Load], highest: float) -> dict[float, Load]:
    """Halve the rate until it meets the target, then bisect."""
    loads = {}
    for halvings in range(MOST_HALVINGS + 1):
        met = highest / 2**halvings
        loads[met] = measure(met)
        if loads[met].meets_slo:
            break
    else:
        return loads
    missed = min(2 * met, highest)
    while missed / met > RATE_PRECISION:
        rate = math.sqrt(met * missed)
        loads[rate] = measure(rate)
        met, missed = (rate, missed) if loads[rate].meets_slo else (met, rate)
    return loads


def _tpot(timing: Timing) -> float:
    return (timing.done - timing.first) / (timing.output_tokens - 1)


def _is_within(timing: Timing, slo: SloConfig) -> bool:
    if slo.ttft_ms is not None and 1e3 * (timing.first - timing.sent) > slo.ttft_ms:
        return False
    return slo.tpot_ms is None or timing.output_tokens < 2 or 1e3 * _tpot(timing) <= slo.tpot_ms


def _percentiles(seconds: Sequence[float]) -> Percentiles:
    p50, p90, p99 = (1e3 * np.percentile(seconds, [50, 90, 99])).tolist()
    return Percentiles(p50=p50, p90=p90, p99=p99)
