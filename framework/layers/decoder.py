"""One rank's part of the model, or of a pipeline stage."""

import pkgutil
from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor

from framework.architecture import Architecture, Connection, LayerSpec
from framework.layers.base import Composite, Layer
from framework.layers.bidirectional.pooler import build_pooler
from framework.layers.context import Batch, Context
from framework.layers.norm import Boundary, NormLayer, WeightlessNorm
from framework.layers.storage import matrices
from framework.layers.vocabulary import VocabularyTable
from framework.spec.tower import Tower
from partita_kernels.embedding.reference import SUPPLIED
from partita_kernels.operands import Activations


def build_layer(spec: LayerSpec | Tower | Connection, context: Context) -> Any:
    return pkgutil.resolve_name(spec.layer)(spec, context)


def wanted_by(branch: Layer) -> dict[str, Any]:
    return {"encoding": branch.encoding, "keep_plain": branch.keep_plain}


class Decoder(Composite):
    def __init__(self, architecture: Architecture, context: Context) -> None:
        self.architecture, self.context = architecture, context
        blocks = architecture.blocks
        ends = [architecture.embedding] * architecture.has_embedding
        ends += [architecture.head] * architecture.has_head
        tables = {
            projection: VocabularyTable(context, projection) for projection in dict.fromkeys(ends)
        }
        self._embedding, self._head = map(tables.get, (architecture.embedding, architecture.head))
        self._embedding_norm = None
        if (eps := architecture.embedding_norm_eps) is not None:
            self._embedding_norm = WeightlessNorm(architecture.hidden, eps, context)
        self._prelude = architecture.prelude and build_layer(architecture.prelude, context)
        self._first_norm = NormLayer(blocks[0].norm, context) if blocks[0].norm else None
        self.branches: list[Layer] = [build_layer(block.branch, context) for block in blocks]
        last_norm = architecture.final_norm if architecture.has_head else None
        norms = [*(block.norm for block in blocks[1:]), last_norm]
        self._boundaries = [Boundary(*pair, context) for pair in zip(blocks, norms, strict=True)]
        self.moe_layers = [branch.moe for branch in self.branches if branch.moe]
        for index, layer in enumerate(self.moe_layers):
            layer.index = index
        self.taps: dict[int, list[Tensor]] = {}  # by block: where to copy the residual entering it
        self.additions: dict[int, Tensor] = {}  # by block: what to add to the residual after it
        tower, pooler = architecture.tower, architecture.pooler
        self.tower = build_layer(tower, context) if tower and architecture.has_embedding else None
        self.pooler = build_pooler(pooler, context) if pooler and architecture.has_head else None
        self.parts = [
            *filter(None, (self.tower, self.pooler)),
            *tables.values(),
            *([self._prelude] if self._prelude else []),
            *([self._first_norm] if self._first_norm else []),
            *self.branches,
            *(norm for boundary in self._boundaries for norm in boundary.parts),
        ]

    def embed(self, ids: Tensor, supplied: Tensor, normed: bool = True) -> Tensor:
        """In a later stage, `supplied` holds the residual of the stage before."""
        if not (self.architecture.has_embedding and self._embedding):
            return supplied[: len(ids)].clone()
        gain = self.architecture.embedding_gain
        supplied_gain = gain if self.architecture.scales_given_embeddings else 1.0
        embedded = self._embedding.look_up(ids, supplied, gain, supplied_gain)
        if self._embedding_norm is None or not normed:
            return embedded
        looked_up = self._embedding_norm(embedded[:, None]).operand("plain")
        return torch.where((ids == SUPPLIED)[:, None], embedded, looked_up)

    def forward(
        self,
        residual: Tensor,
        batch: Batch,
        out: Tensor,
        only: Sequence[int] | None = None,
    ) -> None:
        """Write the final hidden states to `out`, or the residual if another stage follows or
        the last block is left out. `only` runs just those blocks, to compile them."""
        blocks, partials, boundary = only or range(len(self.branches)), residual[:, None], None
        assert self._first_norm
        batch = batch._replace(residual=residual)
        if self._prelude:
            batch = batch._replace(prelude=self._prelude(Activations(residual), batch))
        for index in blocks[:-1] if batch.defers_last_block else blocks:
            branch = self.branches[index]
            branch.prefetch(len(residual))
            x = (
                boundary(partials, residual, **wanted_by(branch))
                if boundary
                else self._first_norm(partials, **wanted_by(branch))
            )
            for tap in self.taps.get(index, ()):
                tap[: len(residual)] = residual
            suffix = self.architecture.cache_suffixes[index]
            own = batch._replace(caches=batch.caches.suffixed(suffix)) if suffix else batch
            partials, boundary = branch(x, own), self._boundaries[index]
            if index in self.additions:
                residual += self.additions[index][: len(residual)]
        assert boundary
        boundary(partials, residual, out=out)
        if batch.defers_last_block:
            out.copy_(residual)
        self.context.ops.prefetch.end()

    @property
    def ends_by_rows(self) -> bool:
        """Whether `run_last_block` may take any of a step's tokens without the others."""
        last = len(self.branches) - 1
        return last > 0 and self.branches[last].row_wise and last not in self.additions

    def run_last_block(self, residual: Tensor, batch: Batch, out: Tensor) -> None:
        branch, norm = self.branches[-1], self._boundaries[-2].norm
        assert norm
        x = norm(residual[:, None], **wanted_by(branch))
        partials = branch(x, batch._replace(residual=residual))
        self._boundaries[-1](partials, residual, out=out)

    def logits(self, hidden: Tensor, divided: bool = False) -> Tensor:
        """As `VocabularyTable.logits`."""
        assert self._head, "only the last stage has the head"
        architecture, scores = self.architecture, self._head.logits(hidden, divided)
        if architecture.logit_gain != 1:
            scores *= architecture.logit_gain
        if cap := architecture.logit_soft_cap:
            scores = torch.tanh_(scores.div_(cap)).mul_(cap)
        return scores

    def precompile_head(self) -> None:
        assert self._head
        self._head.precompile()

    def distinct_blocks(self) -> list[int]:
        """A few blocks that, run in this order, launch every kernel variant of the whole model."""
        kinds = [
            (
                repr(block.branch).replace(block.branch.name, ""),
                *((matrix.encoding, matrix.nbytes) for matrix in matrices(branch)),
            )
            for block, branch in zip(self.architecture.blocks, self.branches, strict=True)
        ]
        seen, chosen = set(), {len(kinds) - 1}
        for index, kind in enumerate(kinds):
            if (pair := (kinds[max(0, index - 1)], kind)) not in seen:
                seen.add(pair)
                chosen |= {max(0, index - 1), index}
        return sorted(chosen)
