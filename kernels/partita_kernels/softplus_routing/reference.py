import torch
import torch.nn.functional as F
from torch import Tensor

from partita_kernels.routing.reference import NO_EXPERT, Rule

COUNT_SHIFT = 16  # a table's entry is an expert, and above these bits how many times it counts


def pack_table(table: Tensor, experts: int) -> Tensor:
    """A row may repeat an expert, but the MoE kernels take a token to each only once. So its first
    mention carries the number of mentions, and each repeat becomes an unused expert, of count 0."""
    table, choices = table.long(), table.shape[1]
    same = table[:, :, None] == table[:, None]
    repeats = same.tril(-1).any(2)
    candidates = torch.arange(min(experts, 2 * choices), device=table.device)
    unused = (table[:, :, None] == candidates).any(1).int().argsort(dim=1, stable=True)
    spare = unused.gather(1, (repeats.cumsum(1) - 1).clamp_min(0))
    return torch.where(repeats, spare, table + (same.sum(2) << COUNT_SHIFT)).int()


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
    """As `routing.reference.route`, with one group and weights that sum to `rule.scale`.

    With a packed `table` [vocabulary, top_k], the ids in `tokens` choose, and there is no bias.
    """
    scores = F.softplus(partials.sum(1)).sqrt()
    if table is None:
        assert bias is not None
        chosen = (scores + bias).topk(rule.top_k).indices
        weights = scores.gather(1, chosen)
    else:
        assert tokens is not None
        entries = table[tokens.clamp(0, len(table) - 1)].long()
        chosen = entries % (1 << COUNT_SHIFT)
        weights = scores.gather(1, chosen) * (entries >> COUNT_SHIFT)
    weights = weights / (weights.sum(1, keepdim=True) + 1e-20) * rule.scale
    shared = torch.arange(rule.experts, rule.experts + rule.shared, device=ids.device)
    is_live = torch.arange(len(ids), device=ids.device)[:, None] < live
    ids.copy_(torch.where(is_live, torch.cat((chosen, shared.expand(len(ids), -1)), 1), NO_EXPERT))
    return F.pad(weights, (0, rule.shared), value=1.0)
