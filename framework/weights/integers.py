"""Unsigned codes that a checkpoint packs into 32-bit words, lowest bits first."""

from typing import NamedTuple

import torch
from torch import Tensor

from framework.arithmetic import cdiv
from framework.planner.storage import WORD_BITS, Packer
from framework.weights.upload import uploaded
from partita_kernels.nvfp4.codes import split_nibbles


class Words(NamedTuple):
    words: Tensor
    bits: int
    axis: int  # of `words`, along which they are packed
    transposed: bool = False
    evens_first: bool = False  # a word holds the codes 0, 2, 4, 6, 1, 3, 5, 7

    def read(self, rows: range, columns: range, device: torch.device) -> Tensor:
        """uint8 [rows, columns]"""
        spans = [columns, rows] if self.transposed else [rows, columns]
        span, each = spans[self.axis], WORD_BITS // self.bits
        spans[self.axis] = range(span.start // each, cdiv(span.stop, each))
        words = uploaded(self.words[tuple(slice(s.start, s.stop) for s in spans)], device)
        lines = words.movedim(self.axis, 1)
        codes = lines.flatten().contiguous().view(torch.uint8).view(len(lines), -1)
        if self.bits == 4:
            codes = split_nibbles(codes)
        if self.evens_first:
            codes = codes.unflatten(1, (-1, 2, 4)).mT.flatten(1)
        codes = codes.narrow(1, span.start % each, len(span)).movedim(1, self.axis)
        return codes.T if self.transposed else codes


class PackedIntegers(NamedTuple):
    """A whole matrix. A weight is (code - zero point) * scale."""

    codes: Words
    zeros: Words | None  # [outputs, groups]; without them, the middle of the codes' range
    groups: Tensor | None = None  # of each input, unless a group's inputs are adjacent

    @classmethod
    def packed_by(
        cls, packer: Packer, bits: int, codes: Tensor, zeros: Tensor | None
    ) -> "PackedIntegers":
        if packer == "compressed-tensors":
            return cls(Words(codes, bits, 1), None if zeros is None else Words(zeros, bits, 0))
        assert zeros is not None
        if packer == "gptq":  # it takes one from each zero point, borrowing across a word
            zeros = zeros + (0x11111111 if bits == 4 else 0x01010101)
        awq = packer == "awq"
        return cls(Words(codes, bits, int(awq), True, awq), Words(zeros, bits, 1, True, awq))

    @property
    def middle(self) -> int:
        return 1 << self.codes.bits - 1

    def zero_points(self, rows: range, groups: int, device: torch.device) -> Tensor:
        """uint8 [rows, groups]"""
        if self.zeros is None:
            return torch.full((len(rows), groups), self.middle, dtype=torch.uint8, device=device)
        return self.zeros.read(rows, range(groups), device)
