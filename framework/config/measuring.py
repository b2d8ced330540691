"""The keys of a measurement: its workload and its latency target."""

from msgspec import Struct


class WorkloadConfig(Struct, frozen=True, kw_only=True, forbid_unknown_fields=True):
    name: str
    clients: int


class SloConfig(Struct, frozen=True, kw_only=True, forbid_unknown_fields=True):
    ttft_ms: float | None
    tpot_ms: float | None
    percentile: float
