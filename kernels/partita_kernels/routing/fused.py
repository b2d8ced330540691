import torch
import triton
import triton.language as tl
from torch import Tensor

from partita_kernels.launch import await_inputs, launch
from partita_kernels.operands import next_power_of_2
from partita_kernels.routing import reference
from partita_kernels.routing.reference import Rule

NO_EXPERT = tl.constexpr(reference.NO_EXPERT)
LOWEST = tl.constexpr(-(2**31))


@triton.jit
def _ordered(merits: tl.tensor) -> tl.tensor:
    """Integers in the floats' order: a warp finds their maximum in one instruction."""
    bits = merits.to(tl.int32, bitcast=True)
    return tl.maximum(bits ^ ((bits >> 31) & 0x7FFFFFFF), LOWEST + 1)


@triton.jit
def _keep_best_groups(merits: tl.tensor, R: tl.constexpr) -> tl.tensor:
    """Which rows of merits [groups, experts of a group] are eligible. The first wins a tie."""
    best, place = tl.max(merits, axis=1, return_indices=True)
    if R.group_score_terms == 2:
        members = tl.arange(0, merits.shape[1])[None, :]
        best += tl.max(tl.where(members == place[:, None], float("-inf"), merits), axis=1)
    order = _ordered(best)
    own, other = order[:, None], order[None, :]
    groups = tl.arange(0, merits.shape[0])
    ahead = (other > own) | ((other == own) & (groups[None, :] < groups[:, None]))
    return tl.sum(ahead.to(tl.int32), axis=1) < R.top_groups


# Choose each token's experts, as `reference.route` does. Even NaN logits give valid, distinct ids.
#
#   partials      [T, PARTIALS, experts + shared_gate]  float32, contiguous
#   ids, weights  [T, top_k + shared]                   contiguous
#
# Grid: (T,), one warp each. Experts are held as [GROUPS, MEMBERS], both padded to powers of two.
@triton.jit
def _route(
    partials: tl.tensor,
    bias: tl.tensor,
    gains: tl.tensor,
    live: tl.tensor,
    ids: tl.tensor,
    weights: tl.tensor,
    PARTIALS: tl.constexpr,
    GROUPS: tl.constexpr,
    MEMBERS: tl.constexpr,
    CHOICES: tl.constexpr,
    R: tl.constexpr,
    OVERLAP: tl.constexpr,
) -> None:
    token = tl.program_id(0).to(tl.int64)
    groups, members = tl.arange(0, GROUPS)[:, None], tl.arange(0, MEMBERS)[None, :]
    experts = groups * (R.experts // R.groups) + members
    exists = (groups < R.groups) & (members < R.experts // R.groups)
    correction = 0.0 if bias is None else tl.load(bias + experts, exists, 0.0)
    await_inputs(OVERLAP)
    is_live = token < tl.load(live)
    WIDTH: tl.constexpr = R.experts + R.shared_gate
    partials += token * PARTIALS * WIDTH
    logits = tl.where(exists, 0.0, float("-inf"))
    gate_logit = 0.0
    for partial in tl.static_range(PARTIALS):
        logits += tl.load(partials + partial * WIDTH + experts, exists, 0.0)
        if R.shared_gate:
            gate_logit += tl.load(partials + partial * WIDTH + R.experts)
    if R.logit_gain != 1:
        logits *= R.logit_gain
    if R.sigmoid:
        scores = tl.sigmoid(logits)
    else:
        scores = tl.exp(logits - tl.max(logits))
        scores /= tl.sum(scores)
    merits = tl.where(exists, scores + correction, float("-inf"))
    if R.top_groups < R.groups:
        merits = tl.where(_keep_best_groups(merits, R)[:, None], merits, float("-inf"))

    order = tl.reshape(tl.where(exists, _ordered(merits), LOWEST), (GROUPS * MEMBERS,))
    experts = tl.reshape(experts, order.shape)
    places = tl.full(order.shape, -1, tl.int32)
    for place in tl.static_range(R.top_k):
        best = order == tl.max(order)
        picked = best & (experts == tl.min(tl.where(best, experts, R.experts)))
        places = tl.where(picked, place, places)
        order = tl.where(picked, LOWEST, order)
    scores = tl.where(places >= 0, tl.reshape(scores, order.shape), 0.0)
    if R.normalize:
        scores /= tl.sum(scores) + 1e-20
    if gains is not None:
        scores *= tl.load(gains + experts, places >= 0, 0.0)
    first = token * (R.top_k + R.shared)
    tl.store(ids + first + places, tl.where(is_live, experts, NO_EXPERT), places >= 0)
    tl.store(weights + first + places, scores * R.scale, places >= 0)
    if R.shared > 0:
        extra = tl.arange(0, CHOICES)
        shared_ids = tl.where(is_live, R.experts + extra, NO_EXPERT)
        gate = tl.sigmoid(gate_logit) if R.shared_gate else 1.0
        tl.store(ids + first + R.top_k + extra, shared_ids, extra < R.shared)
        tl.store(weights + first + R.top_k + extra, gate, extra < R.shared)


def route(
    partials: Tensor,
    bias: Tensor | None,
    live: Tensor,
    rule: Rule,
    ids: Tensor,
    *,
    gains: Tensor | None = None,
) -> Tensor:
    tokens, count, _ = partials.shape
    assert partials.is_contiguous() and ids.is_contiguous() and partials.dtype == torch.float32
    weights = partials.new_empty(ids.shape)
    sizes = (rule.groups, rule.experts // rule.groups, max(1, rule.shared))
    padded = map(next_power_of_2, sizes)
    tensors = (partials, bias, gains, live, ids, weights)
    launch(_route, (tokens,), *tensors, count, *padded, rule, num_warps=1)
    return weights
