"""Prometheus metrics and the status line. Counters are plain ints, read only at a scrape."""

import time
from collections import Counter
from collections.abc import Iterator

from prometheus_client import CollectorRegistry, Histogram, generate_latest
from prometheus_client.core import CounterMetricFamily, GaugeMetricFamily, Metric

from framework.protocol import Stats

_SECONDS = [round(step * 10.0**power, 4) for power in range(-3, 3) for step in (1, 2, 3, 5, 7.5)]


class Metrics:
    def __init__(self) -> None:
        self.stats = Stats()
        self.prompt_tokens = 0
        self.generated_tokens = 0
        self.finished: Counter[str] = Counter()
        self.refused: Counter[int] = Counter()
        self._registry = CollectorRegistry()
        self._registry.register(self)
        self.first_token = self._histogram("time_to_first_token", "From arrival to first token")
        self.per_token = self._histogram("time_per_output_token", "A sequence's mean, after it")
        self.duration = self._histogram("request_duration", "From arrival to a sequence's end")
        self._last_status = time.monotonic(), self.stats, 0

    def exposition(self) -> bytes:
        return generate_latest(self._registry)

    def collect(self) -> Iterator[Metric]:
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
            ("preemptions", "Sequences set back for lack of KV pages", stats.preemptions),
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

    def _histogram(self, name: str, meaning: str) -> Histogram:
        return Histogram(
            f"partita_{name}_seconds", meaning, registry=self._registry, buckets=_SECONDS
        )
