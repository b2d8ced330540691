"""Messages between the frontend and a lead rank. They travel as msgpack, never as pickle.

The frontend checks every value before it is sent, so none of them can fail a step.
"""

import struct
from collections.abc import Callable
from typing import Literal, Protocol

from msgspec import Struct

from framework.control import Operation
from framework.errors import PartitaError, error_for_status
from framework.spec.pooler import Mode

LogprobsMode = Literal["raw", "temperature", "processed"]
Finish = Literal["stop", "length", "abort", "error"]


class Sampling(Struct, frozen=True, kw_only=True, omit_defaults=True):
    seed: int = 0  # below 2**64; the frontend draws one for an unseeded request
    temperature: float = 1.0  # 0 is greedy
    top_k: int = 0  # 0 keeps all tokens
    top_p: float = 1.0
    min_p: float = 0.0
    repetition_penalty: float = 1.0
    presence_penalty: float = 0.0
    frequency_penalty: float = 0.0
    logit_bias: dict[int, float] = {}
    allowed: bytes = b""  # if not all tokens are: a bit for each, as in a grammar's mask
    banned: tuple[tuple[int, ...], ...] = ()  # runs of two tokens or more that no reply may hold

    @property
    def penalties(self) -> tuple[float, float, float]:
        return self.repetition_penalty, self.presence_penalty, self.frequency_penalty


class LogprobsRequest(Struct, frozen=True, kw_only=True, omit_defaults=True):
    top: int = 0  # likeliest alternatives to report at each position
    token_ids: tuple[int, ...] = ()  # tokens to report at each position
    mode: LogprobsMode = "raw"  # for output tokens; prompt tokens are always raw
    prompt_from: int | None = None  # first prompt position to score, at least 1


class Grammar(Struct, frozen=True):
    kind: Literal["json_schema", "regex", "lark"]
    text: str


class MaskBudget(Struct, frozen=True, array_like=True):
    """When slow masks take more than `seconds` of a step, the call with the largest part fails."""

    call: int  # the same for all sequences of a call
    seconds: float


class ImageSpan(Struct, frozen=True, array_like=True):
    """The positions of a prompt that one picture, or one tile of it, fills."""

    offset: int
    length: int
    height: int
    width: int
    digest: bytes  # SHA-256 of the size and the pixels
    pixels: bytes  # uint8 [height, width, 3]

    @property
    def end(self) -> int:
        return self.offset + self.length


class Submit(Struct, frozen=True, kw_only=True, omit_defaults=True, tag=True):
    """Run one sequence. It ends with exactly one `Output` whose `finish` is set."""

    id: int
    prompt: list[int]  # zeros, one a position, when `embeddings` is given
    max_tokens: int  # 0 only scores or pools the prompt, and ends with "length"
    min_tokens: int = 0  # stop tokens cannot be sampled before this many
    stop_token_ids: tuple[int, ...] = ()  # EOS ids too, unless the request ignores them
    sampling: Sampling = Sampling()
    logprobs: LogprobsRequest | None = None
    grammar: Grammar | None = None
    mask_budget: MaskBudget | None = None
    pooling: Mode | tuple[Mode, ...] | None = None  # several lie side by side
    pool_from: int = 0  # earlier positions are left out
    pool_head: bool = False  # the result then passes the layers of the checkpoint's pooler
    second_segment: int = 0  # where the second text of a pair starts, if the model tells them apart
    images: tuple[ImageSpan, ...] = ()  # in order
    embeddings: bytes | None = None  # float32 [len(prompt), hidden], in place of token lookups
    return_experts: bool = False
    cache_salt: str = ""
    adapter: int = 0  # the id of a loaded LoRA adapter; 0 is the base model
    priority: int = 0  # lower runs first
    max_wait_seconds: float | None = None  # then it goes first; the same for all requests
    replica: int | None = None  # below `Ready.replicas`; None leaves the choice to the router

    @property
    def pooling_modes(self) -> tuple[Mode, ...]:
        return (self.pooling,) if isinstance(self.pooling, str) else self.pooling or ()

    def prompt_keys(self) -> list[int]:
        """The prefix cache's key for each position. Only an image's keys have the top bit set."""
        keys = self.prompt.copy()
        for image in self.images:
            words = [word | 1 << 63 for word in struct.unpack("<4Q", image.digest)]
            keys[image.offset : image.end] = (words * image.length)[: image.length]
        return keys


class Abort(Struct, frozen=True, tag=True):
    """End these sequences with "abort". Unknown and finished ids are ignored."""

    ids: list[int]


class Control(Struct, frozen=True, tag=True):
    """An operation on the engine itself, answered by a `Reply` with the same id."""

    id: int
    operation: Operation


class TokenLogprobs(Struct, frozen=True, array_like=True):
    """Scores at one position. A value may be -inf."""

    logprob: float  # of the token at this position
    top_ids: list[int]
    top_logprobs: list[float]
    requested: list[float]  # of `LogprobsRequest.token_ids`


class Output(Struct, array_like=True, omit_defaults=True, gc=False):
    """What one step added to one sequence."""

    id: int
    tokens: list[int]  # a stop token is included; may be empty
    finish: Finish | None = None
    error: str | None = None  # the cause, when finish is "error"
    cached_tokens: int | None = None  # in the sequence's first output
    logprobs: list[TokenLogprobs] | None = None  # one for each of `tokens`
    prompt_logprobs: list[TokenLogprobs] | None = None  # whole, in the first output
    pooled: list[float] | None = None  # the final hidden state, not normalised
    experts: list[list[list[int]]] | None = None  # [position][MoE layer][choice], at the finish


class Stats(Struct, frozen=True, kw_only=True, array_like=True):
    running: int = 0
    queued: int = 0
    held_pages: int = 0  # in use by requests; 0 whenever the engine is idle
    cached_pages: int = 0  # held by the prefix cache alone, so free to evict
    total_pages: int = 0
    host_cached_pages: int = 0
    host_total_pages: int = 0
    # Totals since start-up.
    steps: int = 0
    computed_prompt_tokens: int = 0
    cached_prompt_tokens: int = 0
    preemptions: int = 0
    host_loaded_tokens: int = 0  # brought back from the host tier
    drafted_tokens: int = 0
    accepted_tokens: int = 0  # of those drafted


class Progress(Struct, frozen=True, omit_defaults=True, tag=True):
    """Sent once a step, and at intervals when idle: its absence means a stuck rank."""

    outputs: list[Output]
    stats: Stats
    # Sequences that have left the queue, and how many seconds ago: nodes share no clock.
    started: tuple[tuple[int, float], ...] = ()


class Ready(Struct, frozen=True, kw_only=True, tag=True):
    pool_tokens: int
    max_len: int  # the plan's, or less when the KV pool cannot hold that much
    weight_bytes: int
    replicas: int = 1  # KV pools, each of `pool_tokens`


class ExpertLoad(Struct, frozen=True):
    layer: int  # among the MoE layers
    counts: list[int]  # tokens sent to each expert since they were last placed
    placement: list[list[int]]  # [rank][slot]: an expert


class Reply(Struct, frozen=True, tag=True):
    id: int
    error: str | None = None
    loads: list[ExpertLoad] = []  # count_experts: a layer appears once for each KV pool
    tensors: list[str] = []  # check_weights: the model's tensors that the update holds
    # apply_weights, on the slowest rank.
    transfer_seconds: float = 0.0
    apply_seconds: float = 0.0

    @classmethod
    def of_all(cls, replies: "list[Reply]") -> "Reply":
        """Several ranks' replies to one `Control`."""
        return cls(
            replies[0].id,
            next((reply.error for reply in replies if reply.error), None),
            [load for reply in replies for load in reply.loads],
            replies[0].tensors,
            max(reply.transfer_seconds for reply in replies),
            max(reply.apply_seconds for reply in replies),
        )


class Failed(Struct, frozen=True, tag=True):
    """A rank's last message."""

    message: str
    exit_status: int

    def error(self) -> PartitaError:
        return error_for_status(self.exit_status, self.message)


class Waiting(Struct, frozen=True, tag=True):
    """From a rank that is starting, and waits for another."""


class Invitation(Struct, frozen=True, tag=True):
    """Where the serving node listens for the others. It reaches them through their ranks."""

    host: str
    port: int
    secret: str


Command = Submit | Abort | Control
Event = Progress | Ready | Reply | Failed | Invitation | Waiting


class EngineLink(Protocol):
    """The frontend's handle on the ranks. All of it runs on one asyncio loop."""

    @property
    def healthy(self) -> bool:
        """Whether the ranks are ready and making progress."""

    async def start(
        self, on_progress: Callable[[Progress], None], on_failure: Callable[[str], None]
    ) -> Ready:
        """Start the ranks and wait for them, or raise a `PartitaError` with the cause.

        `on_failure` is called at most once, if a rank dies or sticks after this has returned.
        """

    def send(self, command: Submit | Abort) -> None:
        """Queue a command without blocking."""

    async def ask(self, operation: Operation) -> Reply:
        """Run a `Control` operation. It is sent before the first suspension."""

    async def close(self) -> None:
        """End the ranks. Safe at any point, also during `start`."""
