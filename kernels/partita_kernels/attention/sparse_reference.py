"""MLA over each token's chosen keys, in PyTorch."""

import numpy as np
import torch
from torch import Tensor

from partita_kernels.attention.interface import AttentionShape, Sequences, SoftmaxParams, StepShape

MOST_KEYS = 1 << 15  # gathered at once


class Backend:
    def __init__(self, attention_shape: AttentionShape) -> None:
        pass

    def captures(self, shape: StepShape) -> bool:
        return False

    def words(self, shape: StepShape) -> int:
        return 0

    def plan(self, shape: StepShape, sequences: Sequences, buffer: np.ndarray) -> None:
        pass

    def bind(
        self, shape: StepShape, buffer: Tensor, positions: Tensor, page_table: Tensor
    ) -> "AttentionMetadata":
        return AttentionMetadata(positions, page_table)


class AttentionMetadata:
    def __init__(self, positions: Tensor, slots: Tensor) -> None:
        self._positions, self._slots = positions, slots[:, : int(positions.max()) + 1]

    def attend_latent(
        self,
        plain: Tensor,
        rotated: Tensor,
        entries: Tensor,
        cache: Tensor,
        up: Tensor,
        softmax: SoftmaxParams,
    ) -> Tensor:
        to_keys, to_values = up[:, : plain.shape[-1]], up[:, plain.shape[-1] :]
        queries = torch.cat((torch.einsum("thp,hpl->thl", plain, to_keys), rotated), dim=-1)
        width, mixed = self._slots.shape[1], []
        repeated = torch.arange(width, device=plain.device) > self._positions[:, None, None]
        tiles = (x.split(max(1, MOST_KEYS // width)) for x in (queries, self._slots, repeated))
        for query, slots, hidden in zip(*tiles, strict=True):
            keys = cache.flatten(0, 2).index_select(0, slots.flatten()).float()
            keys = keys.unflatten(0, slots.shape)
            scores = (query.float() @ keys.mT * softmax.scale).masked_fill_(hidden, -torch.inf)
            if softmax.sinks is not None:
                scores = torch.cat((scores, softmax.sinks[:, None].expand(len(keys), -1, 1)), 2)
            weights = scores.softmax(-1)[..., :width]
            mixed.append((weights @ keys[..., : up.shape[-1]]).to(plain.dtype))
        return torch.einsum("thl,hvl->thv", torch.cat(mixed), to_values).contiguous()
