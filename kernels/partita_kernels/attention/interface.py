"""What every attention backend takes. A backend is built from an `AttentionShape`."""

from dataclasses import dataclass
from typing import NamedTuple, Protocol

import numpy as np
import torch
from torch import Tensor

from partita_kernels.operands import Activations, Encoding

LEAST_SHARED = 256  # tokens; reading a shorter common prefix once does not pay for the merge


@dataclass(frozen=True, kw_only=True)
class AttentionShape:
    """One rank's heads and cache."""

    heads: int
    kv_heads: int
    head_dim: int  # of a cached key and value; the latent's width under MLA
    latent: bool
    page_size: int
    max_sequences: int
    dtype: torch.dtype
    fp8: bool = False  # whether the cache is in FP8
    loose: bool = False  # whether the host knows only upper bounds of the decodes' positions
    window: int | None = None  # of the layers that use it: older keys need no work
    max_len: int = 0
    # Under MLA, the widths of a head: the two parts of its key, and its value.
    plain_dim: int = 128
    rope_dim: int = 64
    value_dim: int = 128
    # "sparse": a token reads so many chosen keys. The backend's `Sparse` class serves such layers.
    # It binds a table with a row of slots for each token, of which position + 1 count at most.
    top_k: int | None = None


class StepShape(NamedTuple):
    """All that a step's kernel launches may depend on, so that one graph serves many steps."""

    tokens: int  # padding included
    mixed: bool  # False: every sequence is a decode


class Sequences(NamedTuple):
    """A step's sequences on the host: decodes, then prefills that continue, then fresh ones."""

    rows: np.ndarray
    starts: np.ndarray
    counts: np.ndarray
    firsts: np.ndarray  # each one's first token in the batch
    decodes: int
    # For each decode, the leading tokens whose pages it shares with the one before; or None.
    shared: np.ndarray | None = None


class SoftmaxParams(NamedTuple):
    scale: float
    window: int | None = None
    soft_cap: float | None = None
    # Only a backend that declares these `mechanisms` meets them.
    chunked: bool = False  # "chunks": a token sees back to the last multiple of `window`
    sinks: Tensor | None = None  # "sinks": float32 [heads], unscaled logits that have no value


class AttentionMetadata(Protocol):
    """Causal attention for one step. The step's own keys are already in the cache."""

    def attend(
        self,
        queries: Tensor,
        keys: Tensor,
        values: Tensor,
        softmax: SoftmaxParams,
        encoding: Encoding,
    ) -> Activations:
        """[tokens, heads * dim] from queries [tokens, heads, dim] and caches [pages, kv_heads,
        page, dim]. The next GEMM wants `encoding`, but takes a plain result too.

        With "narrow_values", the values and the result have a `dim` of their own, and both caches
        are slices of the same lines.
        """

    def attend_latent(
        self,
        plain: Tensor,
        rotated: Tensor,
        entries: Tensor,
        cache: Tensor,
        up: Tensor,
        softmax: SoftmaxParams,
    ) -> Tensor:
        """MLA's [tokens, heads, value_dim].

        `plain` and `rotated` are the two parts of the queries, [tokens, heads, *]. `entries` is
        this step's part of the cache [pages, 1, page, latent + rope]. `up` expands a latent to
        keys and values: [heads, plain_dim + value_dim, latent].
        """


class AttentionBackend(Protocol):
    def captures(self, shape: StepShape) -> bool:
        """Whether a CUDA graph can hold steps of this shape."""

    def words(self, shape: StepShape) -> int:
        """The size of the int32 work list."""

    def plan(self, shape: StepShape, sequences: Sequences, buffer: np.ndarray) -> None:
        """Write the next step's work list on the host."""

    def bind(
        self, shape: StepShape, buffer: Tensor, positions: Tensor, page_table: Tensor
    ) -> AttentionMetadata:
        """Attention that follows whatever list is in `buffer` when it runs."""


# The names of the first release.
Geometry = AttentionShape
Shape = StepShape
Scoring = SoftmaxParams
Work = AttentionMetadata
