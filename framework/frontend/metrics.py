"""Prometheus metrics and the status line. Counters are plain ints, read only at a scrape."""

import time
from collections import Counter
from collections.abc import Iterator, Sequence
from functools import partial

from prometheus_client import generate_latest
from prometheus_client.core import CounterMetricFamily, GaugeMetricFamily, InfoMetricFamily, Metric
from prometheus_client.registry import Collector

from framework.frontend.histogram import Histogram
from framework.protocol import Stats

_SECONDS = [round(step * 10.0**power, 4) for power in range(-3, 3) for step in (1, 2, 3, 5, 7.5)]
_TOKENS = [step * 10**power for power in range(7) for step in (1, 2, 5)]
_BOUNDS: dict[str, Sequence[float]] = {"seconds": _SECONDS, "tokens": _TOKENS}


class Metrics:
    def __init__(self) -> None:
        self.stats = Stats()
        self.prompt_tokens = 0
        self.generated_tokens = 0
        self.finished: Counter[str] = Counter()
        self.refused: Counter[int] = Counter()
        self._histograms: list[Histogram] = []
        seconds, tokens = partial(self._histogram, "seconds"), partial(self._histogram, "tokens")
        self.first_token = seconds("time_to_first_token", "From arrival to first token")
        self.per_token = seconds("time_per_output_token", "A sequence's mean time between tokens")
        self.duration = seconds("request_duration", "From arrival to a sequence's end")
        self.queue = seconds("request_queue_time", "From admission to a sequence's first step")
        self.prefill = seconds("request_prefill_time", "From the first step to the first token")
        self.decode = seconds("request_decode_time", "From the first token to a sequence's end")
        self.token_gap = seconds("inter_token_latency", "Between two outputs of a sequence")
        self.prompt_length = tokens("request_prompt", "A finished sequence's prompt")
        self.output_length = tokens("request_generated", "A finished sequence's output")
        self._last_status = time.monotonic(), self.stats, 0

    def exposition(self, model_name: str = "", label_all: bool = False) -> bytes:
        """A label changes a series' identity, so only `label_all` puts the model's name on each."""
        label, families = {"model_name": model_name}, list(self._families())
        for family in families if label_all else ():
            family.samples = [each._replace(labels=each.labels | label) for each in family.samples]
        families.append(InfoMetricFamily("partita_model", "The served model", label))
        return generate_latest(_Scrape(families))

    def observe_gaps(self, now: float, last_tokens_at: list[float]) -> None:
        """Nearly all of a step's sequences had their last token in the same step."""
        first, count = last_tokens_at[0], len(last_tokens_at)
        if last_tokens_at.count(first) == count:
            return self.token_gap.observe(now - first, count)
        for then, times in Counter(last_tokens_at).items():
            self.token_gap.observe(now - then, times)

    def _families(self) -> Iterator[Metric]:
        yield from (histogram.family() for histogram in self._histograms)
        stats = self.stats
        for name, meaning, value in (
            ("requests_running", "Sequences in the batch", stats.running),
            ("requests_queued", "Sequences waiting for the batch", stats.queued),
            ("kv_pages_held", "KV pages in use by requests", stats.held_pages),
            ("kv_pages_cached", "KV pages held by the prefix cache alone", stats.cached_pages),
            ("kv_pages", "KV pages in the pool", stats.total_pages),
            ("kv_usage_ratio", "The share of KV pages in use by requests", self._kv_usage),
            ("host_pages_cached", "KV pages in the host tier", stats.host_cached_pages),
            ("host_pages", "KV pages that the host tier has room for", stats.host_total_pages),
        ):
            yield GaugeMetricFamily(f"partita_{name}", meaning, value)
        for name, meaning, value in (
            ("prompt_tokens", "Prompt tokens submitted", self.prompt_tokens),
            ("computed_prompt_tokens", "Prompt tokens computed", stats.computed_prompt_tokens),
            ("cached_prompt_tokens", "Prompt tokens found cached", stats.cached_prompt_tokens),
            ("generated_tokens", "Tokens generated", self.generated_tokens),
            ("preemptions", "Sequences preempted for lack of KV pages", stats.preemptions),
            ("host_loaded_tokens", "Tokens loaded from the host tier", stats.host_loaded_tokens),
            ("drafted_tokens", "Draft tokens verified", stats.drafted_tokens),
            ("accepted_tokens", "Draft tokens accepted", stats.accepted_tokens),
            ("steps", "Engine steps", stats.steps),
        ):
            yield CounterMetricFamily(f"partita_{name}", meaning, value)
        for name, meaning, label, counts in (
            ("requests_finished", "Sequences ended", "reason", self.finished),
            ("http_errors", "Calls answered with an error status", "status", self.refused),
        ):
            family = CounterMetricFamily(f"partita_{name}", meaning, labels=[label])
            for key, count in counts.items():
                family.add_metric([str(key)], count)
            yield family

    def status_line(self) -> str | None:
        """What happened since the last line, or None if nothing did."""
        then, old, generated = self._last_status
        now, new = time.monotonic(), self.stats
        self._last_status = now, new, self.generated_tokens
        if new.steps == old.steps and not new.running and not new.queued:
            return None
        computed = new.computed_prompt_tokens - old.computed_prompt_tokens
        cached = new.cached_prompt_tokens - old.cached_prompt_tokens
        line = (
            f"running {new.running}, queued {new.queued}, "
            f"prompt {computed / (now - then):.0f} tok/s, "
            f"output {(self.generated_tokens - generated) / (now - then):.0f} tok/s, "
            f"KV {self._kv_usage:.0%}, cache hits {cached / max(cached + computed, 1):.0%}, "
            f"preemptions {new.preemptions - old.preemptions}"
        )
        if new.host_total_pages:
            loaded = new.host_loaded_tokens - old.host_loaded_tokens
            full = new.host_cached_pages / new.host_total_pages
            line += f", host KV {full:.0%}, loaded back {loaded} tok"
        if drafted := new.drafted_tokens - old.drafted_tokens:
            line += f", drafts accepted {(new.accepted_tokens - old.accepted_tokens) / drafted:.0%}"
        return line

    @property
    def _kv_usage(self) -> float:
        return self.stats.held_pages / max(self.stats.total_pages, 1)

    def _histogram(self, unit: str, name: str, meaning: str) -> Histogram:
        self._histograms.append(Histogram(f"partita_{name}_{unit}", meaning, _BOUNDS[unit]))
        return self._histograms[-1]


class _Scrape(Collector):
    def __init__(self, families: list[Metric]) -> None:
        self._families = families

    def collect(self) -> list[Metric]:
        return self._families
