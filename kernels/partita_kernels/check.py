"""Comparing kernels with their references, on the very calls that a model makes.

Those calls use variants that are compiled anyway, so the check compiles nothing.
"""

from collections.abc import Callable, Iterator
from contextlib import ExitStack, contextmanager
from functools import partial
from importlib import import_module
from types import ModuleType
from typing import Any

import torch
from torch import Tensor

from partita_kernels.activation_quant.reference import dequantize
from partita_kernels.attention import reference as attention_reference
from partita_kernels.attention.interface import (
    AttentionBackend,
    AttentionShape,
    Sequences,
    StepShape,
)
from partita_kernels.block_sparse import check as block_sparse
from partita_kernels.compressed_attention.check import written_entries
from partita_kernels.indexer.check import judge_choice
from partita_kernels.lora import reference as lora_reference
from partita_kernels.lora.interface import LoraBackend
from partita_kernels.moe.interface import MoeBackend
from partita_kernels.operands import Activations, Matrix
from partita_kernels.recurrent.interface import States, Work
from partita_kernels.routing.reference import NO_EXPERT
from partita_kernels.sampling import reference as sampling_reference
from partita_kernels.sampling.interface import SamplerBackend

# Of a row's norm, by the coarsest type that a call reads or writes. A broken kernel gives about 1.
TOLERANCES = {
    torch.float32: 0.005,
    torch.float16: 0.02,
    torch.bfloat16: 0.05,
    torch.int8: 0.08,
    torch.float8_e4m3fn: 0.15,
}
CHOICE_TOLERANCE = 0.15  # of the tokens that a filter keeps
AGREEMENT = 0.6  # the least share of equal choices; near ties may fall either way
GEMMS = ("linear", "gated_linear", "linear_partials")
ROW_KERNELS = {
    "activation": ("gate_heads",),
    "adjustments": ("adjust",),
    "block_sparse": ("attend_groups",),
    "compressed_attention": (
        "rotate_heads",
        "norm_rope_and_store",
        "copy_and_store",
        "attend",
        "attend_groups",
    ),
    "embedding": ("locate", "embed"),
    "activation_quant": ("quantize",),
    "gemm": (*GEMMS, "gated_codes"),
    "indexer": ("norm_rope_and_store", "slots_of"),
    "kda": ("sigmoid_gated_norm",),
    "ngram_table": ("look_up", "gate"),
    "norm": ("add_norm", "mean_squares", "norm_sections"),
    "recurrent": ("gated_norm",),
    "rope": ("rope_and_store", "latent_rope_and_store"),
    "static_int8": ("quantize",),
    "streams": ("read", "write", "norm_streams", "activate", "mix"),
    "weight_only": GEMMS,
}
WRITE_IN_PLACE = (
    "add_norm",
    "norm_sections",
    "rope_and_store",
    "latent_rope_and_store",
    "norm_rope_and_store",
    "copy_and_store",
    "add_deltas",
    "adjust",
)

Judge = Callable[[Callable[..., Any], tuple[Any, ...], dict[str, Any]], tuple[Any, float]]


def row_error(found: Tensor, expected: Tensor) -> float:
    """The worst row's error, against its own norm or the typical one, whichever is larger."""
    if not expected.is_floating_point():
        return float(not torch.equal(found.long(), expected.long()))
    found, expected = (x.float().reshape(len(x), -1) for x in (found, expected))
    sound = expected.isfinite().all(1)  # a model that overflows is not the kernel's fault
    if not sound.any():
        return 0.0
    norms = expected[sound].norm(dim=1)
    errors = (found - expected)[sound].norm(dim=1) / norms.maximum(norms.median()).clamp_min(1e-20)
    return float(errors.nan_to_num(torch.inf).max())


def _tensors(value: Any, like: Any) -> Iterator[Tensor]:
    """The tensors of a result, in those forms that the kernel's own result `like` has."""
    if isinstance(value, Activations):
        if like.plain is not None:
            yield value.operand("plain")
        if like.codes is not None and value.codes is not None and value.scales is not None:
            yield dequantize(value.codes, value.scales)
    elif isinstance(value, tuple):
        for pair in zip(value, like, strict=True):
            yield from _tensors(*pair)
    else:
        yield value


def _copy(value: Any) -> Any:
    return value.clone() if isinstance(value, Tensor) else value


def _tolerance(value: Any) -> float:
    if isinstance(value, Matrix):  # not by its scales, which both sides read alike
        return max(_tolerance(value.values), TOLERANCES[value.dtype])
    if isinstance(value, tuple):
        return max(map(_tolerance, value), default=0.0)
    return TOLERANCES.get(value.dtype, 0.0) if isinstance(value, Tensor) else 0.0


def _at_slots(cache: Tensor, slots: Tensor) -> Tensor:
    """The lines that were written, as [tokens * kv_heads, width]."""
    lines = cache.view(torch.uint8)[slots // cache.shape[2], :, slots % cache.shape[2]]
    return lines.view(cache.dtype).flatten(0, 1)


def _outline(value: Any) -> Any:
    if isinstance(value, Tensor):
        return value.shape, value.dtype
    if isinstance(value, States):  # not by its place, which differs in every layer
        return value.shape
    return tuple(map(_outline, value)) if isinstance(value, tuple) else value


def _with_states(reference: Callable[..., Any]) -> Judge:
    """For a kernel whose last arguments are `States` and `Work`. Sequences that share their state
    with others race, and are left out."""

    def judge(kernel: Any, args: tuple[Any, ...], _: dict[str, Any]) -> tuple[Any, float]:
        *inputs, states, work = args
        lists = [work.decodes, work.decodes[:0] if work.prefills is None else work.prefills]
        pages = [states.table[entries[:, 0], 0] * (entries[:, 2] > 0) for entries in lists]
        uses = torch.cat(pages).bincount()
        lists = [each[(uses[own] == 1) & (own > 0)] for each, own in zip(lists, pages, strict=True)]
        if not len(entries := torch.cat(lists)):
            return kernel(*args), 0.0
        rows, before = entries[:, 0], states.read(entries[:, 0])
        expected, after = reference(*inputs, states, Work(*lists)), states.read(rows)
        states.write(rows, before)
        found = kernel(*args)
        tokens = [first + at for _, first, count, _ in entries.tolist() for at in range(count)]
        pairs = (found[tokens], expected[tokens]), (states.read(rows), after)
        return found, max(row_error(*pair) for pair in pairs)

    return judge


def _by_entries(
    reference: Any, kernel: Any, args: tuple[Any, ...], _: dict[str, Any]
) -> tuple[Any, float]:
    found, expected = written_entries(kernel, reference, args)
    return kernel(*args), row_error(found, expected) if len(found) else 0.0


def halves_swapped(matrix: Matrix) -> Matrix:
    def swap(rows: Tensor) -> Tensor:
        return rows.view(torch.uint8).roll(rows.shape[1] // 2, 1).view(rows.dtype)

    scales = None if matrix.scales is None else swap(matrix.scales)
    return matrix._replace(values=swap(matrix.values), scales=scales)


class KernelChecker(ExitStack):
    """While open, the first call of each kind to a watched kernel also runs its reference."""

    def __init__(self) -> None:
        super().__init__()
        self.errors: dict[str, float] = {}  # the worst of each kernel
        self.mismatches: dict[str, tuple[float, float]] = {}  # an error, and what was allowed
        self.live = 0  # the step's tokens, without padding; with none, nothing is compared
        self._seen: set[str] = set()

    def watch_operation(self, operation: str, module: ModuleType) -> None:
        reference = import_module(f"partita_kernels.{operation}.reference")
        if module is reference:
            return
        if operation == "block_sparse":
            self._watch(module, "choose", block_sparse.judge_choice, CHOICE_TOLERANCE)
            judge = partial(block_sparse.judge_attention, self._by_rows(reference.attend))
            self._watch(module, "attend", judge)
        if operation in ("routing", "softplus_routing"):
            self._watch(module, "route", self._by_choices(reference.route), CHOICE_TOLERANCE)
        if operation == "indexer":
            self._watch(module, "choose", judge_choice, CHOICE_TOLERANCE)
        if operation == "compressed_attention":
            for name in ("compress", "average"):
                self._watch(module, name, partial(_by_entries, getattr(reference, name)))
        if operation == "kda":
            self._watch(module, "scan", _with_states(reference.scan))
        if operation == "recurrent":
            for name in ("convolve", "scan"):
                self._watch(module, name, _with_states(getattr(reference, name)))
        for name in ROW_KERNELS.get(operation, ()):
            self._watch(module, name, self._by_rows(getattr(reference, name)))

    def watch_lora(self, backend: LoraBackend) -> None:
        if not isinstance(backend, lora_reference.Backend):
            self._watch(backend, "add_deltas", self._by_rows(lora_reference.add_deltas))

    def watch_experts(self, backend: MoeBackend) -> None:
        if backend.reference is None:
            return
        reference = import_module(backend.reference).run_experts

        def judge(kernel: Any, args: tuple[Any, ...], options: dict[str, Any]) -> tuple[Any, float]:
            x, ids, weights, gate_up, *rest = args
            if backend.up_first:
                gate_up = halves_swapped(gate_up)
            expected = reference(x, ids, weights, gate_up, *rest, **options)
            found, routed = kernel(*args, **options), (ids != NO_EXPERT).any(1)
            if not routed.any():
                return found, 0.0
            return found, row_error(found[routed].float().sum(1), expected[routed].sum(1))

        self._watch(backend, "run_experts", judge)

    def watch_sampler(self, backend: SamplerBackend) -> None:
        def cutoffs(kernel: Any, args: tuple[Any, ...], named: dict[str, Any]) -> tuple[Any, float]:
            found, expected = kernel(*args, **named), sampling_reference.find_cutoffs(*args)
            kept, wanted = ((args[0] >= cutoff[:, None]).sum(1) for cutoff in (found, expected))
            return found, float((((kept - wanted).abs() - 1) / wanted.clamp_min(1)).max())

        def draws(kernel: Any, args: tuple[Any, ...], named: dict[str, Any]) -> tuple[Any, float]:
            found = kernel(*args, **named)
            sampled = args[1].settings[:, 0] > 0  # the others are padding
            same = (found == sampling_reference.draw(*args))[sampled]
            return found, float(same.float().mean() < AGREEMENT)

        if not isinstance(backend, sampling_reference.Backend):
            self._watch(backend, "find_cutoffs", cutoffs, CHOICE_TOLERANCE)
            self._watch(backend, "draw", draws, CHOICE_TOLERANCE)

    def watch_attention(self, backend: AttentionBackend, attention_shape: AttentionShape) -> None:
        dense = attention_reference.Backend
        reference = (dense.Sparse if attention_shape.top_k else dense)(attention_shape)
        if isinstance(backend, type(reference)):
            return
        plan, bind = backend.plan, backend.bind
        name = "attend_latent" if attention_shape.latent else "attend"

        def plan_both(shape: StepShape, sequences: Sequences, buffer: Any) -> None:
            plan(shape, sequences, buffer)
            reference.plan(shape, sequences, buffer)

        def bind_both(*args: Any) -> Any:
            metadata = bind(*args)
            if self.live:
                self._watch(metadata, name, self._by_rows(getattr(reference.bind(*args), name)))
            return metadata

        self.enter_context(_replaced(backend, "plan", plan_both))
        self.enter_context(_replaced(backend, "bind", bind_both))

    def _watch(self, owner: Any, name: str, judge: Judge, tolerance: float = 0.0) -> None:
        kernel = getattr(owner, name)
        label = f"{kernel.__module__}.{name}"

        def watched(*args: Any, **options: Any) -> Any:
            kind = (
                repr((label, self.live, _outline((*args, *options.items())))) if self.live else ""
            )
            if not kind or kind in self._seen:
                return kernel(*args, **options)
            self._seen.add(kind)
            found, error = judge(kernel, args, options)
            self.errors[label] = max(error, self.errors.get(label, 0.0))
            if error > (allowed := tolerance or _tolerance((*args, *options.values(), found))):
                self.mismatches[label] = max((error, allowed), self.mismatches.get(label, (0, 0)))
            return found

        self.enter_context(_replaced(owner, name, watched))

    def _by_rows(self, reference: Callable[..., Any]) -> Judge:
        name = reference.__name__
        copy = _copy if name in WRITE_IN_PLACE else lambda value: value

        def judge(kernel: Any, args: tuple[Any, ...], options: dict[str, Any]) -> tuple[Any, float]:
            copies = [copy(value) for value in args]
            expected = reference(*copies, **{key: copy(value) for key, value in options.items()})
            found = kernel(*args, **options)
            pairs = list(zip(_tensors(found, found), _tensors(expected, found), strict=True))
            if name == "linear_partials":
                pairs = [(ours.float().sum(1), theirs.float().sum(1)) for ours, theirs in pairs]
            if name == "add_norm" and args[1] is not None:  # the residual
                pairs.append((args[1], copies[1]))
            pairs = [(ours[: self.live], theirs[: self.live]) for ours, theirs in pairs]
            if name.endswith("and_store"):  # the caches follow the slots
                at = next(at for at, value in enumerate(args) if value.dtype == torch.int64)
                slots, caches = (
                    args[at][: self.live],
                    zip(args[at + 1 :], copies[at + 1 :], strict=True),
                )
                pairs += [
                    (_at_slots(a, slots), _at_slots(b, slots)) for a, b in caches if a.numel()
                ]
            return found, max(row_error(*pair) for pair in pairs)

        return judge

    def _by_choices(self, reference: Callable[..., Any]) -> Judge:
        def judge(kernel: Any, args: tuple[Any, ...], options: dict[str, Any]) -> tuple[Any, float]:
            *inputs, ids = args
            expected_ids = torch.empty_like(ids)
            expected, found = reference(*inputs, expected_ids, **options), kernel(*args, **options)
            tied = (inputs[0].sum(1).sort().values.diff() == 0).any(1)
            same = (ids.sort().values == expected_ids.sort().values).all(1) | tied
            same &= found.sort().values.isclose(expected.sort().values, 0.01, 1e-6, True).all(1)
            return found, float(same[: self.live].float().mean() < AGREEMENT)

        return judge


@contextmanager
def _replaced(owner: Any, name: str, replacement: Any) -> Iterator[None]:
    original = getattr(owner, name)
    setattr(owner, name, replacement)
    try:
        yield
    finally:
        setattr(owner, name, original)
