"""The keys of a measurement: its workload, and the limits that it is held to."""

from typing import Annotated, Any

from msgspec import Meta

from framework.config.values import Count, Positive, Section, Text

Share = Annotated[float, Meta(ge=0, le=1)]


class WorkloadConfig(Section, frozen=True, kw_only=True):
    name: str
    clients: Count
    rate: Positive | None
    requests: Count | None
    prompt_tokens: Count | None
    output_tokens: Count
    prefix_tokens: Annotated[int, Meta(ge=0, le=2**31 - 1)]
    spread: Share
    path: Text | None
    turns: Count | None = None
    fields: dict[str, Any] | None = None


class SloConfig(Section, frozen=True, kw_only=True):
    ttft_ms: Positive | None
    tpot_ms: Positive | None
    percentile: Annotated[float, Meta(ge=1, le=100)]
    max_kl: Annotated[float, Meta(ge=0, le=1e9)] | None
    min_top1_agreement: Share | None

    @property
    def limits_latency(self) -> bool:
        return self.ttft_ms is not None or self.tpot_ms is not None

    @property
    def limits_accuracy(self) -> bool:
        return self.max_kl is not None or self.min_top1_agreement is not None
