"""A decoder: an embedding, a stack of residual blocks, and a head."""

from collections.abc import Iterator
from dataclasses import dataclass, replace
from typing import ClassVar

from framework.architecture.attention import Attention, LatentAttention
from framework.architecture.feed_forward import Mlp, Moe
from framework.architecture.tensors import Norm, Projection, Shard, Vector, Weight


@dataclass(frozen=True)
class Block:
    """residual += gain * output_norm(branch(norm(residual)))"""

    norm: Norm
    branch: Attention | LatentAttention | Mlp | Moe
    output_norm: Norm | None = None
    gain: float = 1.0

    def weights(self) -> Iterator[Weight]:
        yield from filter(None, (self.norm, self.output_norm))
        yield from self.branch.weights()


@dataclass(frozen=True, kw_only=True)
class Draft:
    """One layer that guesses token t + 2 from the model's state at t and the token t + 1.

    Its input is [embedding_norm(embedding), state_norm(state)]. `join` makes the residual from
    that; without one, attention reads it as it is, and the state is the residual.
    """

    taps: tuple[int, ...] = ()  # the layers whose inputs `fuse` reads; none: the final state
    fuse: Projection | None = None
    embedding: Projection | None = None  # None: the model's
    embedding_norm: Norm | None = None
    state_norm: Norm | None = None
    join: Projection | None = None
    normed_residual: bool = False  # without `join`: the residual starts after `state_norm`
    attention_norm: Norm | None = None
    attention: Attention | LatentAttention
    feed_forward: Block
    final_norm: Norm | None = None
    normed_state: bool = False  # the next guess takes its state after `final_norm`
    head: Projection | None = None  # None: the model's
    offsets: Vector | None = None  # row i of the head is the token i + offsets[i]
    unused: tuple[str, ...] = ()
    renames: tuple[tuple[str, str], ...] = ()
    tied_head: ClassVar[bool] = False

    @property
    def mixtures(self) -> list[Moe]:
        return [branch] if isinstance(branch := self.feed_forward.branch, Moe) else []

    def weights(self) -> Iterator[Weight]:
        yield from filter(None, (self.fuse, self.embedding, self.join, self.head, self.offsets))
        norms = (self.embedding_norm, self.state_norm, self.attention_norm, self.final_norm)
        yield from filter(None, norms)
        yield from self.attention.weights()
        yield from self.feed_forward.weights()


@dataclass(frozen=True, kw_only=True)
class Architecture:
    vocabulary: int
    hidden: int
    blocks: tuple[Block, ...]  # two for each of the checkpoint's layers
    final_norm: Norm
    tied_head: bool
    embedding_gain: float = 1.0
    logit_gain: float = 1.0
    logit_soft_cap: float | None = None
    unused: tuple[str, ...] = ()  # regular expressions for tensors that are harmless to skip
    renames: tuple[tuple[str, str], ...] = ()  # other spellings in tensor names, and ours
    draft: Draft | None = None  # its own multi-token prediction layer
    # A pipeline stage lacks one end or both.
    has_embedding: bool = True
    has_head: bool = True

    @property
    def embedding(self) -> Projection:
        return self._over_vocabulary("model.embed_tokens")

    @property
    def head(self) -> Projection:
        return self.embedding if self.tied_head else self._over_vocabulary("lm_head")

    @property
    def attentions(self) -> list[Attention | LatentAttention]:
        branches = (block.branch for block in self.blocks)
        return [branch for branch in branches if isinstance(branch, Attention | LatentAttention)]

    @property
    def mixtures(self) -> list[Moe]:
        return [block.branch for block in self.blocks if isinstance(block.branch, Moe)]

    @property
    def max_positions(self) -> int:
        return min(attention.rope.max_positions for attention in self.attentions)

    @property
    def layers(self) -> int:
        return len(self.blocks) // 2

    def stage(self, index: int, stages: int) -> "Architecture":
        """One of `stages` runs of whole layers. The last, which also samples, is never longer."""
        first, end = (-(-at * self.layers // stages) for at in (index, index + 1))
        blocks = self.blocks[2 * first : 2 * end]
        return replace(self, blocks=blocks, has_embedding=index == 0, has_head=index == stages - 1)

    def weights(self) -> Iterator[Weight]:
        if self.has_embedding:
            yield self.embedding
        if self.has_head:
            if not (self.tied_head and self.has_embedding):
                yield self.head
            yield self.final_norm
        for block in self.blocks:
            yield from block.weights()

    def cached_values(self, shard: Shard) -> int:
        """Values that one token adds to one rank's KV cache, over all layers."""
        return sum(attention.cached_values(shard) for attention in self.attentions)

    def _over_vocabulary(self, name: str) -> Projection:
        return Projection(name, self.vocabulary, self.hidden, "vocabulary", quantizable=False)
