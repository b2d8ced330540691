"""What the scheduler tells the ranks, and what comes back. Plain data throughout."""

from typing import Protocol

from msgspec import Struct

from framework.protocol import Control, Reply, Submit, TokenLogprobs

PADDING_PAGE = 0  # never given to a request: padded graph rows write their KV here
NOT_A_TOKEN = -1  # sampled from a row of logits that holds NaN or has no token left
NO_SLOT = -1


class Admission(Struct, frozen=True):
    """A request takes a row of the device's tables, when it starts or resumes."""

    row: int
    request: Submit
    generated: list[int]  # its output so far, after a preemption
    slot: int = NO_SLOT  # for its adapter, which is copied there unless it is there already


class Step(Struct, kw_only=True):
    """One ragged batch: sequence i computes `counts[i]` tokens from position `starts[i]`.

    The device keeps each row's tokens and appends what it samples, so a step may name a token
    that the scheduler has not seen yet. A step may read pages that the same step writes.
    """

    rows: list[int] = []
    starts: list[int] = []
    counts: list[int] = []
    samples: list[bool] = []  # whether a token is sampled after the sequence's last position
    admissions: list[Admission] = []
    # (row, cache group, first block, the pages of each block from there on); cached ones too.
    page_grants: list[tuple[int, int, int, list[int]]] = []
    # For recurrent state: (from, to) pages to copy before the step, in this order.
    snapshots: list[tuple[int, int]] = []
    restores: list[tuple[int, int]] = []
    # Under speculation: so many leading sequences are decodes. Each verifies `counts[i] - 1` draft
    # tokens. Their `starts` are upper bounds: only the device knows what the last step accepted.
    decodes: int = 0
    # With a host tier: (from, to) pages to copy out, then to copy back, before all else.
    stores: list[tuple[int, int]] = []
    loads: list[tuple[int, int]] = []
    reused_pages: list[int] = []  # handed out for this step, and perhaps still being copied out
    # In a pipeline, where only the last stage samples: the inputs of the leading decodes.
    decoded: list[int] = []
    # Under dp_attention: the most tokens in any rank's step, and whether any holds a prefill.
    # A rank with no work of its own gets a step with no rows.
    agreed: tuple[int, bool] | None = None
    # Likewise: the most sequences with drafts on any rank, and the longest draft.
    agreed_drafts: tuple[int, int] = (0, 0)


class Extras(Struct, kw_only=True):
    """A sequence's results beyond its tokens. Only what its request asked for is set."""

    logprobs: list[TokenLogprobs] | None = None
    # Position p's hidden state scores token p + 1, so this holds the prompt tokens from
    # max(start + 1, prompt_from) to min(start + count, len(prompt) - 1), both included.
    prompt_logprobs: list[TokenLogprobs] | None = None
    # With the prompt's last position. Mean pooling needs every position computed in one row.
    pooled: list[float] | None = None
    experts: list[list[list[int]]] | None = None  # for each position computed in this step


class StepResult(Struct):
    tokens: list[list[int]]  # for each sequence of the step; empty where none was sampled
    extras: dict[int, Extras] = {}  # by index in the step


class PendingResult(Protocol):
    def wait(self) -> StepResult:
        """Block until the device has finished the step."""


class Executor(Protocol):
    """A rank's device, as the step loop sees it. Neither launch waits for the device."""

    def forward(self, step: Step) -> None:
        """Launch the model's forward pass."""

    def sample(self, masks: dict[int, bytes]) -> PendingResult:
        """Launch head and sampler for the last `forward`.

        `masks` holds the allowed tokens by index in the step: ceil(vocabulary / 32) little-endian
        32-bit words, one bit a token. A sequence with drafts has a further mask for each, up to
        the first that the grammar rejects.
        """

    def drafts(self) -> dict[int, list[int]]:
        """The last `forward`'s draft tokens by index in the step, if any are under a grammar.

        This waits for the drafter, but not for the model.
        """

    def hash_embeddings(self, embeddings: bytes) -> list[int]:
        """A 63-bit content hash for each position of `Submit.embeddings`."""

    def control(self, command: Control) -> Reply:
        """Run the device's part of an operation. No step is in flight."""
