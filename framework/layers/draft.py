"""The one layer of an MTP, EAGLE or EAGLE-3 draft."""

import torch
from torch import Tensor

from framework.architecture import Draft, DraftSpec, Norm
from framework.layers.base import Composite
from framework.layers.context import Batch, Context
from framework.layers.decoder import Decoder, build_layer, wanted_by
from framework.layers.linear import Linear
from framework.layers.norm import Boundary, NormLayer
from framework.layers.vocabulary import VocabularyTable
from framework.weights.source import Source
from partita_kernels.operands import Activations


def _normed(norm: NormLayer | None, x: Tensor) -> Tensor:
    return norm(x[:, None]).operand("plain") if norm else x


class DraftNetwork(Composite):
    """What every draft with weights has: a way to read the model's states."""

    def __init__(self, spec: DraftSpec, model: Decoder, context: Context) -> None:
        self.spec, self._model = spec, model
        self._fuse = Linear(context, spec.fuse) if spec.fuse else None

    def tap(self, tokens: int) -> Tensor:
        """A buffer that each forward pass of the model fills with the residuals that we read."""
        model, taps = self._model, self.spec.taps
        hidden, context = model.architecture.hidden, model.context
        features = torch.zeros(
            tokens, len(taps) * hidden, dtype=context.dtype, device=context.device
        )
        for layer, columns in zip(taps, features.split(hidden, dim=1), strict=True):
            model.taps.setdefault(model.architecture.layer_starts[layer], []).append(columns)
        return features

    def state_of(self, features: Tensor) -> Tensor:
        """From the model's final hidden states, or its tapped residuals side by side."""
        return self._fuse(Activations(features)) if self._fuse else features


class DraftLayer(DraftNetwork):
    spec: Draft

    def __init__(self, spec: Draft, model: Decoder, context: Context) -> None:
        def norm(norm_spec: Norm | None) -> NormLayer | None:
            return NormLayer(norm_spec, context) if norm_spec else None

        super().__init__(spec, model, context)
        self._join = Linear(context, spec.join) if spec.join else None
        self._embedding, self._head = (
            VocabularyTable(context, p) if p else None for p in (spec.embedding, spec.head)
        )
        self._embedding_norm, self._state_norm = norm(spec.embedding_norm), norm(spec.state_norm)
        self._attention_norm, block = norm(spec.attention_norm), spec.feed_forward
        self._attention = build_layer(spec.attention, context)
        self.feed_forward = build_layer(block.branch, context)
        self._middle = Boundary(block, block.norm, context)
        self._end = Boundary(block, spec.final_norm, context)
        self._token_ids: Tensor | None = None  # of the head's rows
        if spec.offsets:
            self._token_ids = torch.arange(spec.offsets.size, device=context.device)
        around = (self._fuse, self._join, self._embedding, self._head, self._attention_norm)
        inner = (self._embedding_norm, self._state_norm, self._attention, self.feed_forward)
        self.parts = list(filter(None, (*around, *inner, *self._middle.parts, *self._end.parts)))

    def load(self, source: Source) -> None:
        super().load(source)
        if (spec := self.spec.offsets) and self._token_ids is not None:
            ids = torch.arange(spec.size) + source.vector(spec.name, spec.size).long().cpu()
            # A wrong id can only make a draft that is rejected.
            self._token_ids.copy_(ids.clamp(0, self._model.architecture.vocabulary - 1))

    def store(self, ids: Tensor, state: Tensor, batch: Batch) -> None:
        """Write these positions' KV. With one layer, that needs no attention and no MLP."""
        self._attention.store(self._enter(ids, state)[0], batch)

    def __call__(self, ids: Tensor, state: Tensor, batch: Batch) -> tuple[Tensor, Tensor]:
        """Logits over the model's vocabulary, and the state for the guess after this one."""
        x, residual = self._enter(ids, state)
        branch, out = self.feed_forward, torch.empty_like(residual)
        x = self._middle(self._attention(x, batch), residual, **wanted_by(branch))
        self._end(branch(x, batch), residual, out=out)
        logits = (self._head or self._model).logits(out)
        if self._token_ids is not None:
            shape = (len(logits), self._model.architecture.vocabulary)
            logits = logits.new_full(shape, -torch.inf).index_copy_(1, self._token_ids, logits)
        return logits, residual if self.spec.final_norm and not self.spec.normed_state else out

    def _enter(self, ids: Tensor, state: Tensor) -> tuple[Activations, Tensor]:
        """Attention's input and the residual."""
        # No id is `SUPPLIED`, so `state` only stands in for the given embeddings.
        table = self._embedding
        embedded = table.look_up(ids, state) if table else self._model.embed(ids, state)
        normed_state = _normed(self._state_norm, state)
        joined = Activations(torch.cat((_normed(self._embedding_norm, embedded), normed_state), 1))
        if self._join is None:
            return joined, normed_state if self.spec.normed_residual else state.clone()
        residual = self._join(joined)
        if self._attention_norm is None:
            return Activations(residual), residual
        return self._attention_norm(residual[:, None], **wanted_by(self._attention)), residual
