"""Upper bounds on speed, from bytes read and GEMMs computed. Launches and links are free."""

from dataclasses import dataclass, replace

from framework.architecture import Projection, Shard
from framework.arithmetic import cdiv
from framework.planner.assessment import Assessment
from framework.planner.weights import distinct_weights

CONTEXT = 1024  # tokens in each sequence


@dataclass(frozen=True, kw_only=True)
class Roofline:
    """Tokens a second, at `context` tokens a sequence."""

    context: int
    batch: int
    prefill: int
    decode_alone: int
    decode_batched: int


class StepTimes:
    """The least seconds that the parts of a step take on one rank."""

    def __init__(self, assessment: Assessment) -> None:
        plan, gpu = assessment.plan, assessment.hardware.gpu
        assert gpu and gpu.terabytes_per_second and gpu.teraflops_16bit
        self._bandwidth, self._wide = gpu.terabytes_per_second * 1e12, gpu.teraflops_16bit * 1e12
        self._narrow = gpu.teraflops_8bit * 1e12 if gpu.teraflops_8bit else self._wide
        self._plan, self._layout = plan, assessment.layout
        self._shard = Shard(0, plan.parallel.layer_ranks)
        self._model = replace(assessment.layout.architecture, tower=None, pooler=None)

    def gemms(self, tokens: int, sequences: int, peers: int = 1) -> float:
        """With `peers` KV pools that send as many tokens each to the same experts."""
        layout, shard, tp = self._layout, self._shard, self._plan.tp
        read = compute = 0.0
        for weight, moe in distinct_weights(self._model):
            if not isinstance(weight, Projection):
                continue
            if weight.split == "vocabulary" and weight != self._model.head:
                continue  # an embedding is looked up, not multiplied
            rows = sequences if weight.split == "vocabulary" else tokens
            size: float = layout.bytes_of(weight, shard.size)
            flops: float = 2 * rows * len(weight.rows(shard)) * len(weight.columns(shard))
            if moe:  # tokens hit experts uniformly, so every rank has an equal part of the work
                size = moe.experts_hit(tokens * peers) * layout.bytes_of(weight, 1) / tp
                flops = 2 * rows * peers * moe.routing.top_k * weight.outputs * weight.inputs / tp
            narrow = layout.format_of(weight).narrow_gemms
            read += size / self._bandwidth
            compute += flops / (self._narrow if narrow else self._wide)
        return max(read, compute)

    def cache_reads(self, context: int) -> list[float]:
        """Seconds for one decode, in each cache."""
        dtype, fp8 = self._plan.dtype, self._plan.cache.fp8
        caches = self._model.caches(self._shard).values()
        return [cache.decode_bytes(context, dtype, fp8) / self._bandwidth for cache in caches]

    def attention(self, context: int) -> float:
        """Seconds for one prompt token that follows `context` others."""
        costs = (block.branch.cost(self._shard, context) for block in self._model.blocks)
        return sum(cost.flops for cost in costs) / self._wide


def roofline(assessment: Assessment) -> Roofline | None:
    """None where the hardware's rates for this dtype are not known."""
    plan, gpu = assessment.plan, assessment.hardware.gpu
    if not (gpu and gpu.terabytes_per_second and gpu.teraflops_16bit) or plan.dtype == "float32":
        return None
    if plan.encoder:
        return None
    times, context = StepTimes(assessment), min(CONTEXT, plan.max_len)
    held = plan.cache.requests_held(assessment.memory.pool_tokens, context, 1)
    batch = max(1, min(plan.scheduler.max_running, held))
    parallel, pools = plan.parallel, len(plan.parallel.leads)

    def decode(sequences: int, peers: int) -> float:
        attention = sequences * sum(times.cache_reads(context))
        return sequences / (times.gemms(sequences, sequences, peers) + attention)

    tokens, peers = plan.scheduler.max_batch_tokens, pools // parallel.dp
    seconds = times.gemms(tokens, cdiv(tokens, context), peers)
    seconds += tokens * times.attention(context // 2)
    busy = pools * parallel.pp  # steps that run at once
    return Roofline(
        context=context,
        batch=batch * pools,
        prefill=round(busy * tokens / seconds),
        decode_alone=round(decode(1, 1)),
        decode_batched=round(busy * decode(cdiv(batch, parallel.pp), peers)),
    )
