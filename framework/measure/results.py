"""What a measurement saves. Later releases may add fields, with defaults, but change none."""

from typing import Literal

from msgspec import Struct

FORMAT = 1


class Accuracy(Struct, frozen=True, kw_only=True):
    tokens: int
    perplexity: float
    reference_perplexity: float | None = None
    kl: float | None = None  # mean, in nats a token
    kl_p99: float | None = None
    top1_agreement: float | None = None


class Percentiles(Struct, frozen=True, kw_only=True):
    p50: float
    p90: float
    p99: float


class Load(Struct, frozen=True, kw_only=True):
    """One pass over a workload."""

    rate: float | None  # of arrivals, a second; None in a closed loop
    requests: int
    failed: int
    seconds: float
    requests_s: float
    output_tok_s: float
    prompt_tok_s: float
    goodput_tok_s: float  # output tokens of the requests that met the latency target
    within_slo: float  # those requests' share
    meets_slo: bool
    ttft_ms: Percentiles
    tpot_ms: Percentiles | None  # None when no reply had a second token
    latency_ms: Percentiles
    first_error: str | None = None


class Result(Struct, frozen=True, kw_only=True):
    format: int = FORMAT
    task: Literal["bench", "eval"]
    model: str
    hardware: str | None = None  # None, here and below: not known of a server given by URL
    gpus: int = 1  # a CPU counts as one
    start_seconds: float | None = None
    gpu_memory_bytes: int | None = None
    host_memory_bytes: int | None = None
    kv_tokens: int | None = None
    workload: str | None = None
    load: Load | None = None  # after a search, at the highest rate that met the target
    search: list[Load] = []
    accuracy: Accuracy | None = None

    @property
    def goodput_per_gpu(self) -> float | None:
        return self.load.goodput_tok_s / self.gpus if self.load else None
