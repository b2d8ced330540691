"""A one-shot all-reduce: each rank writes its rows into every rank's inbox, and sums its own.

There are no flags or fences. An empty place holds NaN, which no rank sends, so a sum is NaN until
all of its rows have arrived. A token's calls take three slots in turn, and each call empties the
slot of the call before. A peer next writes there two calls later. By then it has read what we sent
in the call between, so the kernel that emptied the slot has ended.
"""

from dataclasses import dataclass

import torch
import triton
import triton.language as tl
from torch import Tensor
from triton.language.extra.cuda import globaltimer

from partita_kernels.activation_quant.fused import row_block, store_quantized
from partita_kernels.gpu import current_gpu
from partita_kernels.launch import await_inputs, launch, warps_for
from partita_kernels.norm.fused import add_to_residual, load_sum, rms_norm
from partita_kernels.operands import Activations, Encoding, cdiv

SLOTS = tl.constexpr(3)
BROKEN = tl.constexpr(3)  # in place of a token's next slot, once a wait has run out
ARRIVED, WAITING, LATE = tl.constexpr(0), tl.constexpr(1), tl.constexpr(2)
# Rows are scaled down, or finite ones could add up to -inf, and make a NaN with a later +inf.
HEADROOM = tl.constexpr(1 / 16)
MOST_TOKENS = 128  # a rank sends its rows to every other, which for more is slower than a ring
MOST_PIECES, LEAST_PIECE = 8, 256


@triton.jit
def _send(row: tl.tensor, peers: tl.tuple, places: tl.tensor, inside: tl.tensor) -> None:
    """Whatever is not finite goes as +inf, which makes a NaN in no sum."""
    row = row.to(peers[0].dtype.element_ty).to(tl.float32)
    row = tl.where(tl.abs(row) < float("inf"), row, float("inf")).to(peers[0].dtype.element_ty)
    for peer in tl.static_range(len(peers)):
        tl.store(peers[peer] + places, row, inside)


@triton.jit
def _await_sum(
    first: tl.tensor,
    inside: tl.tensor,
    nanoseconds: tl.tensor,
    RANKS: tl.constexpr,
    STRIDE: tl.constexpr,
) -> tuple[tl.tensor, tl.tensor]:
    """The sum over ranks, in their order, and whether it came in time."""
    started, state = globaltimer(), tl.full((), WAITING, tl.int32)
    total = tl.zeros(first.shape, tl.float32)
    while state == WAITING:
        late = (globaltimer() - started).to(tl.float32) >= nanoseconds
        total = tl.zeros(first.shape, tl.float32)
        for rank in tl.static_range(RANKS):
            row = tl.load(first + rank * STRIDE, inside, 0.0, volatile=True)
            total += HEADROOM * row.to(tl.float32)
        # Each thread reads its own time, so they agree on it here.
        state = tl.max(tl.where(total == total, ARRIVED, tl.where(late, LATE, WAITING)))
    return total * (1 / HEADROOM), state == ARRIVED


# The sum of `partials` over all ranks, and then what `norm.add_norm` does with a sum.
#
#   partials  [T, PARTIALS, WIDTH]           tokens lie STRIDE apart; T is the same on every rank
#   inbox     [SLOTS, ranks, TOKENS, WIDTH]  this rank's; all NaN before the first call
#   peers                                    every rank's inbox, this one's among them
#   slots     [TOKENS]  int32                each token's next slot; zeros before the first call
#   residual, weight                         both None to write the sum alone, into `plain`
#
# Grid: (T, cdiv(WIDTH, PIECE)). Each program sends a piece of a row. The last of a row then waits
# for the whole of it. A rank's own sum is rounded to the inbox's type, and ranks are added in
# their order in float32, so all get the same bits. After a wait that runs out, the token's results
# are NaN in this call and all later ones. With `fatal`, the kernel fails instead.
@triton.jit(do_not_specialize=["rank", "fatal"], debug=True)
def _all_reduce_norm(
    partials: tl.tensor,
    residual: tl.tensor,
    weight: tl.tensor,
    scalar: tl.tensor,
    plain: tl.tensor,
    codes: tl.tensor,
    scales: tl.tensor,
    eps: tl.tensor,
    gain: tl.tensor,
    offset: tl.tensor,
    inbox: tl.tensor,
    peers: tl.tuple,
    slots: tl.tensor,
    rank: tl.tensor,
    nanoseconds: tl.tensor,
    fatal: tl.tensor,
    TOKENS: tl.constexpr,
    STRIDE: tl.constexpr,
    PARTIALS: tl.constexpr,
    WIDTH: tl.constexpr,
    ENCODING: tl.constexpr,
    C: tl.constexpr,
    PIECE: tl.constexpr,
    OVERLAP: tl.constexpr,
) -> None:
    RANKS: tl.constexpr = len(peers)
    SENDER: tl.constexpr = TOKENS * WIDTH
    await_inputs(OVERLAP)
    token = tl.program_id(0).to(tl.int64)
    slot = tl.load(slots + token)
    current = slot % SLOTS * RANKS * SENDER + token * WIDTH
    previous = (slot + SLOTS - 1) % SLOTS * RANKS * SENDER + token * WIDTH

    piece = tl.program_id(1) * PIECE + tl.arange(0, PIECE)
    row = load_sum(partials + token * STRIDE + piece, piece < WIDTH, PARTIALS, WIDTH)
    tl.debug_barrier()  # every thread has read `slot` before the piece arrives and it moves on
    _send(row, peers, current + rank * SENDER + piece, piece < WIDTH)
    for sender in tl.static_range(RANKS):
        tl.store(inbox + previous + sender * SENDER + piece, float("nan"), piece < WIDTH)
    if tl.program_id(1) < tl.num_programs(1) - 1:
        return

    columns = tl.arange(0, C)[None, :]
    inside, places = columns < WIDTH, token * WIDTH + columns
    if weight is not None:
        stream = tl.load(residual + places, inside, 0.0)
        scale = tl.load(weight + columns, inside, 0.0)
    timeout = tl.where(slot == BROKEN, 0.0, nanoseconds)
    total, arrived = _await_sum(inbox + current + columns, inside, timeout, RANKS, SENDER)
    valid = arrived & (slot != BROKEN)
    tl.store(slots + token, tl.where(valid, (slot + 1) % SLOTS, BROKEN))
    if not valid:
        total = tl.where(inside, float("nan"), total)
        # It fails in one thread, so the message is printed once.
        tl.device_assert((fatal == 0) | (columns > 0), "a rank never joined the all-reduce")

    if weight is not None:
        total = add_to_residual(total, stream, residual + places, inside, gain, scalar)
        total = rms_norm(total, scale, eps, offset, WIDTH)
    if plain is not None:
        tl.store(plain + places, total, inside)
    if codes is not None:
        rows = token + tl.arange(0, 1)
        store_quantized(total, rows, rows >= 0, codes, scales, WIDTH, ENCODING)


def inbox_shape(ranks: int, tokens: int, width: int) -> tuple[int, int, int, int]:
    """For steps of up to `tokens`, or as many as the kernel takes. Programs wait for each other,
    so a step's must all be on the GPU at once."""
    return SLOTS.value, ranks, min(tokens, MOST_TOKENS, current_gpu().sms), width


@dataclass(frozen=True)
class FusedAllReduce:
    """One rank's end. All ranks make the same calls in the same order, each on one stream."""

    rank: int
    inboxes: tuple[Tensor, ...]  # by rank
    slots: Tensor
    most_tokens: int
    seconds: float  # that a wait may take
    fatal: bool  # whether a wait that runs out ends this process's use of the GPU

    @classmethod
    def over(cls, inboxes: list[Tensor], rank: int, seconds: float) -> "FusedAllReduce":
        """No rank may make a call until this has run on the devices of all."""
        own = inboxes[rank].fill_(torch.nan)
        slots = own.new_zeros(own.shape[2], dtype=torch.int32)
        return cls(rank, tuple(inboxes), slots, len(slots), seconds, fatal=False)

    @property
    def dtype(self) -> torch.dtype:
        return self.inboxes[self.rank].dtype

    @property
    def width(self) -> int:
        return self.inboxes[self.rank].shape[3]

    def takes(self, x: Tensor) -> bool:
        return 0 < len(x) <= self.most_tokens and x.shape[-1] == self.width

    def timed_out(self) -> bool:
        """It waits for the device."""
        return bool((self.slots == BROKEN.value).any())

    def sum(self, partials: Tensor) -> Tensor:
        """[tokens, partials, width] on each rank to [tokens, width]."""
        result = Activations.empty(partials, self.dtype, "plain", keep_plain=True)
        self._launch(partials, (None, None, None), result, (0.0, 1.0, 0.0), "plain")
        return result.operand("plain")

    def add_norm(
        self,
        partials: Tensor,
        residual: Tensor,
        weight: Tensor,
        eps: float,
        *,
        gain: float = 1.0,
        scalar: Tensor | None = None,
        offset: float = 0.0,
        encoding: Encoding = "plain",
        keep_plain: bool = False,
        out: Tensor | None = None,
    ) -> Activations:
        """As `norm.add_norm`, over the partials of all ranks."""
        assert residual.is_contiguous()
        assert out is None or (encoding == "plain" and out.is_contiguous())
        result = Activations(out)
        if out is None:
            result = Activations.empty(partials, weight.dtype, encoding, keep_plain)
        self._launch(partials, (residual, weight, scalar), result, (eps, gain, offset), encoding)
        return result

    def _launch(
        self,
        partials: Tensor,
        operands: tuple[Tensor | None, ...],
        result: Activations,
        numbers: tuple[float, ...],
        encoding: Encoding,
    ) -> None:
        assert self.takes(partials) and partials[0].is_contiguous()
        tokens, count, width = partials.shape
        columns, after = row_block(width), self.rank + 1
        # One SM alone is slow to fill the links, so idle ones take a share of each row.
        pieces = 1 << (min(current_gpu().sms // tokens, MOST_PIECES).bit_length() - 1)
        piece = min(columns, max(columns // pieces, LEAST_PIECE))
        peers = self.inboxes[after:] + self.inboxes[:after]  # so that ranks start on different ones
        launch(
            _all_reduce_norm,
            (tokens, cdiv(width, piece)),
            *(partials, *operands, *result, *map(float, numbers)),
            *(self.inboxes[self.rank], peers, self.slots, self.rank),
            *(self.seconds * 1e9, int(self.fatal)),
            *(len(self.slots), partials.stride(0), count, width, encoding, columns, piece),
            num_warps=warps_for(columns, per_thread=8),
            maxnreg=128,  # with fewer, the compiler reads the ranks' rows one after another
            sanitize_overflow=False,  # which `debug` would bring with the assertion
        )
