"""The layers of a DFlash draft."""

import torch
from torch import Tensor

from framework.architecture import BlockDraft
from framework.layers.context import Batch, Context
from framework.layers.decoder import Decoder, build_layer, wanted_by
from framework.layers.draft import DraftNetwork
from framework.layers.norm import Boundary, NormLayer


class BlockDraftLayers(DraftNetwork):
    spec: BlockDraft

    def __init__(self, spec: BlockDraft, model: Decoder, context: Context) -> None:
        super().__init__(spec, model, context)
        first, *others = (block.norm for block in spec.blocks)
        assert first and self._fuse
        self._context_norm = NormLayer(spec.context_norm, context)
        self._first_norm = NormLayer(first, context)
        self._branches = [build_layer(block.branch, context) for block in spec.blocks]
        pairs = zip(spec.blocks, (*others, spec.final_norm), strict=True)
        self._boundaries = [Boundary(*pair, context) for pair in pairs]
        norms = (norm for boundary in self._boundaries for norm in boundary.parts)
        self.parts = [self._fuse, self._context_norm, self._first_norm, *self._branches, *norms]

    def store(self, state: Tensor, batch: Batch) -> None:
        """Write these positions' KV. Every layer makes it from the same state."""
        context = self._context_norm(state[:, None])
        for block, branch in zip(self.spec.blocks, self._branches, strict=True):
            if block.branch.attention:
                branch.store(context, batch)

    def __call__(self, ids: Tensor, like: Tensor, causal: Batch, whole: Batch) -> Tensor:
        """Logits for each token's own position. In `whole`, a token sees all of its block.

        `like` stands in for given embeddings, of which there are none.
        """
        residual = self._model.embed(ids, like, normed=False)
        out = torch.empty_like(residual)
        wanted = [*map(wanted_by, self._branches), {"out": out}]
        x = self._first_norm(residual[:, None], **wanted[0])
        for index, block in enumerate(self.spec.blocks):
            batch = causal if block.branch.name in self.spec.causal else whole
            partials = self._branches[index](x, batch)
            x = self._boundaries[index](partials, residual, **wanted[index + 1])
        return self._model.logits(out)
