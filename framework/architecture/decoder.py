"""A decoder: an embedding, a stack of residual blocks, and a head."""

from collections import Counter
from collections.abc import Iterator
from dataclasses import dataclass, replace
from functools import cached_property
from typing import ClassVar

from framework.arithmetic import cdiv
from framework.errors import ConfigError
from framework.layers.attention.spec import Attention
from framework.layers.mla.spec import LatentAttention
from framework.layers.moe.spec import Moe
from framework.layers.streams.spec import Connection
from framework.spec.caches import CacheSpec, Paged
from framework.spec.layer import LayerSpec
from framework.spec.pooler import Pooler
from framework.spec.tensors import Norm, Projection, Shard, Vector, Weight
from framework.spec.tower import Tower
from framework.spec.wrappers import HEAD

DRAFT = "#draft"  # the suffix of a draft's cache names
UNBOUNDED_CONTEXT = 2**17  # for a model none of whose layers has a limit


@dataclass(frozen=True)
class Block:
    """residual = scalar * (residual + gain * output_norm(branch(norm(residual))))"""

    norm: Norm | None  # a layer's first block has one, unless its connection norms
    branch: LayerSpec
    output_norm: Norm | None = None
    gain: float = 1.0
    starts_layer: bool = False  # if no block says so, every second one does
    scalar: Vector | None = None  # of one value
    # With several streams: it reads the block's input from them, and replaces the residual sum.
    connection: Connection | None = None

    def own_weights(self) -> Iterator[Weight]:
        yield from filter(None, (self.norm, self.output_norm, self.scalar))
        yield from self.connection.weights() if self.connection else ()

    def weights(self) -> Iterator[Weight]:
        yield from self.own_weights()
        yield from self.branch.weights()


@dataclass(frozen=True, kw_only=True)
class DraftSpec:
    """A small network that guesses tokens from the model's states."""

    taps: tuple[int, ...] = ()  # the layers whose inputs `fuse` reads; none: the final state
    fuse: Projection | None = None
    embedding: Projection | None = None  # None: the model's
    final_norm: Norm | None = None
    head: Projection | None = None  # None: the model's
    unused: tuple[str, ...] = ()
    renames: tuple[tuple[str, str], ...] = ()
    tied_head: ClassVar[bool] = False

    @property
    def branches(self) -> list[LayerSpec]:
        raise NotImplementedError

    @property
    def moe_layers(self) -> list[Moe]:
        return [moe for branch in self.branches if (moe := branch.moe)]

    def caches(self, shard: Shard) -> dict[str, CacheSpec]:
        own = (branch.caches(shard) for branch in self.branches)
        return {name + DRAFT: cache for caches in own for name, cache in caches.items()}

    def weights(self) -> Iterator[Weight]:
        raise NotImplementedError


@dataclass(frozen=True, kw_only=True)
class BlockDraft(DraftSpec):
    """Layers that fill in the mask tokens after a request's last token, all in one pass.

    For earlier positions, each layer's keys and values come from context_norm(fuse(taps)).
    """

    context_norm: Norm
    blocks: tuple[Block, ...]
    causal: frozenset[str]  # the attention layers in which a token sees none after it
    mask_token: int
    block_size: int  # that it was trained on, counting the request's last token

    @property
    def branches(self) -> list[LayerSpec]:
        return [block.branch for block in self.blocks]

    def weights(self) -> Iterator[Weight]:
        yield from filter(None, (self.fuse, self.context_norm, self.final_norm))
        for block in self.blocks:
            yield from block.weights()


@dataclass(frozen=True, kw_only=True)
class Draft(DraftSpec):
    """One layer that guesses token t + 2 from the model's state at t and the token t + 1.

    Its input is [embedding_norm(embedding), state_norm(state)]. `join` makes the residual from
    that; without one, attention reads it as it is, and the state is the residual.
    """

    embedding_norm: Norm | None = None
    state_norm: Norm | None = None
    join: Projection | None = None
    normed_residual: bool = False  # without `join`: the residual starts after `state_norm`
    attention_norm: Norm | None = None
    attention: Attention | LatentAttention
    feed_forward: Block
    normed_state: bool = False  # the next guess takes its state after `final_norm`
    offsets: Vector | None = None  # row i of the head is the token i + offsets[i]

    @property
    def branches(self) -> list[LayerSpec]:
        return [self.attention, self.feed_forward.branch]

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
    blocks: tuple[Block, ...]
    final_norm: Norm | None  # None: the final connection norms
    tied_head: bool
    final_connection: Connection | None = None  # merges the streams into one, for that norm
    embedding_gain: float = 1.0
    scales_given_embeddings: bool = True  # whether that gain also applies to `input_embeds`
    embedding_norm_eps: float | None = None  # of a norm without weights on what is looked up
    prelude: LayerSpec | None = None  # runs once on the embeddings, and any block may read it
    logit_gain: float = 1.0
    logit_soft_cap: float | None = None
    unused: tuple[str, ...] = ()  # regular expressions for tensors that are harmless to skip
    renames: tuple[tuple[str, str], ...] = ()  # (another spelling in tensor names, ours)
    draft: Draft | None = None  # its own multi-token prediction layer
    tower: Tower | None = None
    pooler: Pooler | None = None  # of a checkpoint that was saved to embed or to classify
    generates: bool = True  # False: it was saved without its language head
    # A pipeline stage lacks one end or both.
    has_embedding: bool = True
    has_head: bool = True

    @property
    def embedding(self) -> Projection:
        return self._over_vocabulary("model.embed_tokens")

    @property
    def head(self) -> Projection:
        return self.embedding if self.tied_head else self._over_vocabulary(HEAD)

    @property
    def streams(self) -> int:
        return self.final_connection.streams if self.final_connection else 1

    @property
    def reads_token_ids(self) -> bool:
        return any(block.branch.reads_token_ids for block in self.blocks)

    @property
    def attentions(self) -> list[Attention | LatentAttention]:
        return [spec for block in self.blocks if (spec := block.branch.attention)]

    @property
    def moe_layers(self) -> list[Moe]:
        return [spec for block in self.blocks if (spec := block.branch.moe)]

    mixtures = moe_layers  # its name in the first release

    @property
    def max_positions(self) -> int:
        limits = (block.branch.max_positions for block in self.blocks)
        return min(filter(None, limits), default=UNBOUNDED_CONTEXT)

    @property
    def layers(self) -> int:
        return len(self.layer_starts)

    @cached_property
    def layer_starts(self) -> list[int]:
        """The first block of each layer."""
        marked = {index for index, block in enumerate(self.blocks) if block.starts_layer}
        return sorted(marked | {0} if marked else range(0, len(self.blocks), 2))

    @cached_property
    def stage_starts(self) -> list[int]:
        """The blocks that may begin a pipeline stage.

        Layers that share KV or an indexer stay together, and all that read token ids stay first.
        """
        if self.prelude:  # only the residual passes from stage to stage
            return [0]
        owners: dict[str, int] = {}
        tied: set[int] = set()
        for index, block in enumerate(self.blocks):
            if block.branch.follows_on:
                tied.add(index)
            if block.branch.reads_token_ids:
                tied.update(range(1, index + 1))
            for name, cache in block.branch.caches(Shard()).items():
                tied.update(range(owners.get(cache.shared_with or "", index) + 1, index + 1))
                owners[name] = index
        return [start for start in self.layer_starts if start not in tied]

    def stage(self, index: int, stages: int) -> "Architecture":
        """A pipeline stage of whole layers. The last also samples, so it gets no spare layer."""
        bounds = [0]
        for following in range(stages - 1, 0, -1):
            even = cdiv((stages - following) * self.layers, stages)
            ideal = self.layer_starts[min(even, self.layers - 1)]
            allowed = self.stage_starts[: len(self.stage_starts) - following + 1]
            bounds.append(min((abs(at - ideal), at) for at in allowed if at > bounds[-1])[1])
        blocks = self.blocks[slice(*[*bounds, None][index : index + 2])]
        return replace(self, blocks=blocks, has_embedding=index == 0, has_head=index == stages - 1)

    @cached_property
    def cache_suffixes(self) -> list[str]:
        """By block. A layer that runs several times has caches of its own each time."""
        runs: Counter[str] = Counter()
        suffixes = []
        for block in self.blocks:
            names = list(block.branch.caches(Shard()))
            earlier = max((runs[name] for name in names), default=0)
            suffixes.append(f"#{earlier}" if earlier else "")
            runs.update(names)
        return suffixes

    def caches(self, shard: Shard) -> dict[str, CacheSpec]:
        """Every layer's on one rank, by name."""
        found: dict[str, CacheSpec] = {}
        latest: dict[str, str] = {}
        for block, suffix in zip(self.blocks, self.cache_suffixes, strict=True):
            for name, cache in block.branch.caches(shard).items():
                if isinstance(cache, Paged) and cache.shared_with:
                    owner = latest.get(cache.shared_with, "")
                    _check_sharing(name, cache, found.get(owner))
                    cache = replace(cache, shared_with=found[owner].shared_with or owner)
                found[name + suffix], latest[name] = cache, name + suffix
        return found

    def weights(self) -> Iterator[Weight]:
        if self.has_embedding:
            yield self.embedding
            yield from self.prelude.weights() if self.prelude else ()
            yield from self.tower.weights() if self.tower else ()
        if self.has_head:
            if not (self.tied_head and self.has_embedding):
                yield self.head
            yield from filter(None, [self.final_norm])
            yield from self.final_connection.weights() if self.final_connection else ()
            yield from self.pooler.weights() if self.pooler else ()
        for block in self.blocks:
            yield from block.weights()

    def cached_values(self, shard: Shard) -> int:
        """Values that one token adds to one rank's KV cache, over all layers."""
        paged = (cache for cache in self.caches(shard).values() if isinstance(cache, Paged))
        return sum(cache.token_values for cache in paged if not cache.shared_with)

    def _over_vocabulary(self, name: str) -> Projection:
        return Projection(name, self.vocabulary, self.hidden, "vocabulary", quantizable=False)


def _check_sharing(name: str, cache: Paged, owner: CacheSpec | None) -> None:
    if not isinstance(owner, Paged):
        why = "no earlier layer keeps KV under that name"
    elif (cache.kv_heads, cache.width, cache.latent) != (owner.kv_heads, owner.width, owner.latent):
        why = "their KV heads differ in number or size"
    elif owner.window and not (cache.window and cache.window <= owner.window):
        why = f"that layer keeps only a window of {owner.window}"
    else:
        return
    raise ConfigError(f"{name} cannot read the KV of {cache.shared_with}: {why}")
