import torch
import triton
import triton.language as tl
from torch import Tensor

from partita_kernels.indexer.top_k import LOWEST, ranks_of
from partita_kernels.launch import await_inputs, launch
from partita_kernels.operands import next_power_of_2
from partita_kernels.routing.fused import NO_EXPERT
from partita_kernels.routing.reference import Rule
from partita_kernels.softplus_routing import reference

COUNT_SHIFT = tl.constexpr(reference.COUNT_SHIFT)
EXPERT_BITS = tl.constexpr((1 << reference.COUNT_SHIFT) - 1)


@triton.jit
def _scores_of(
    partials: tl.tensor, count: tl.tensor, experts: tl.tensor, mask: tl.tensor, R: tl.constexpr
) -> tl.tensor:
    logits = tl.zeros(experts.shape, tl.float32)
    for part in range(count):
        logits += tl.load(partials + part * R.experts + experts, mask, 0.0)
    small = tl.exp(-tl.abs(logits))
    # Adding one would round a small value away, and the root magnifies that.
    series = small * (1 - small * (0.5 - small * (1 / 3 - small / 4)))
    return tl.sqrt(tl.maximum(logits, 0.0) + tl.where(small < 0.03, series, tl.log(1 + small)))


# Choose each token's experts, as `reference.route` does. Even NaN logits give valid, distinct ids.
#
#   partials      [T, count, experts]  float32, contiguous
#   ids, weights  [T, top_k + shared]  contiguous
#
# Grid: (T,), one warp each. Either `bias` is None, or `table` and `tokens` are.
@triton.jit(do_not_specialize=["count"])
def _route_by_softplus(
    partials: tl.tensor,
    bias: tl.tensor,
    table: tl.tensor,
    tokens: tl.tensor,
    live: tl.tensor,
    ids: tl.tensor,
    weights: tl.tensor,
    count: tl.tensor,
    VOCABULARY: tl.constexpr,
    EXPERTS: tl.constexpr,
    CHOICES: tl.constexpr,
    R: tl.constexpr,
    OVERLAP: tl.constexpr,
) -> None:
    await_inputs(OVERLAP)
    row, places = tl.program_id(0).to(tl.int64), tl.arange(0, CHOICES)
    partials += row * count * R.experts
    routed = places < R.top_k
    if table is None:
        experts = tl.arange(0, EXPERTS)
        exists = experts < R.experts
        merits = _scores_of(partials, count, experts, exists, R)
        order = tl.where(exists, ranks_of(merits + tl.load(bias + experts, exists, 0.0)), LOWEST)
        chosen, times = tl.zeros((CHOICES,), tl.int32), routed.to(tl.int32)
        for place in tl.static_range(R.top_k):
            best = tl.min(tl.where(order == tl.max(order), experts, EXPERTS))
            chosen = tl.where(places == place, best, chosen)
            order = tl.where(experts == best, LOWEST, order)
    else:
        token = tl.minimum(tl.maximum(tl.load(tokens + row), 0), VOCABULARY - 1)
        entries = tl.load(table + token * R.top_k + places, routed, 0)
        chosen, times = entries & EXPERT_BITS, entries >> COUNT_SHIFT
    scores = _scores_of(partials, count, chosen, routed, R) * times
    scores = tl.where(routed, scores / (tl.sum(scores) + 1e-20) * R.scale, 1.0)
    chosen = tl.where(routed, chosen, R.experts + places - R.top_k)
    at, inside = row * (R.top_k + R.shared) + places, places < R.top_k + R.shared
    tl.store(ids + at, tl.where(row < tl.load(live), chosen, NO_EXPERT), inside)
    tl.store(weights + at, scores, inside)


def route(
    partials: Tensor,
    bias: Tensor | None,
    live: Tensor,
    rule: Rule,
    ids: Tensor,
    *,
    table: Tensor | None = None,
    tokens: Tensor | None = None,
) -> Tensor:
    assert partials.is_contiguous() and ids.is_contiguous() and partials.dtype == torch.float32
    weights = partials.new_empty(ids.shape)
    tensors = (partials, bias, table, tokens, live, ids, weights)
    padded = map(next_power_of_2, (rule.experts, ids.shape[1]))
    sizes = (partials.shape[1], 0 if table is None else len(table), *padded)
    launch(_route_by_softplus, (len(ids),), *tensors, *sizes, rule, num_warps=1)
    return weights
