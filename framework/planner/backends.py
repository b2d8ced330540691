"""What each backend supports, declared without importing its library."""

from collections.abc import Collection, Mapping, Sequence
from dataclasses import dataclass, field, replace
from typing import Any, ClassVar

from msgspec import Struct

from framework.architecture import Architecture, LayerSpec, Paged, Shard
from framework.config.schema import Option
from framework.config.values import Section
from framework.errors import ConfigError
from framework.planner.declarations import declared, own_keys
from framework.planner.formats import Fp8Weights, Nvfp4Blackwell
from framework.planner.hardware import HOPPER, Hardware
from framework.planner.libraries import FLASHINFER, TRITON_KERNELS, Library
from framework.planner.plan import AS_CONFIGURED, UNQUANTIZED, Backend, ParallelPlan, Quantization

NVFP4_W4A4 = "nvfp4 quant.scheme=w4a4"
OTHER_KERNELS = {  # schemes that do not run on the kernels of their format's first
    Nvfp4Blackwell.implementation: " quant.scheme=w4a4",
    Fp8Weights.implementation: " quant.scheme=w8a16",
}
MECHANISMS = {
    "sinks": "attention sinks",
    "chunks": "chunked attention",
    "narrow_values": "values narrower than keys",
    "sparse": "sparse attention",
    "compressed": "compressed attention",
    "pooled": "sparse attention over groups",
    "clamped_silu": "the clamped SiLU",
    "expert_biases": "biases on experts",
    "clamped_swiglu": "the clamped SwiGLU",
}
EVERY_MECHANISM = frozenset(MECHANISMS)


@dataclass(frozen=True, kw_only=True)
class Needs:
    """What a backend is asked to run."""

    architecture: Architecture
    hardware: Hardware
    dtype: str
    quantization: Quantization
    page_size: int
    fp8_cache: bool = False
    speculation: bool = False
    parallel: ParallelPlan = field(default_factory=ParallelPlan)
    options: Mapping[str, Any] = field(default_factory=dict)  # the backend's own keys

    @property
    def expert_formats(self) -> set[str]:
        """Empty for a dense model, which asks nothing of a MoE backend."""
        experts = (moe.expert(0) for moe in self.architecture.moe_layers)
        formats = (self.quantization.format_of(each.down) for each in experts)
        return {format.name + OTHER_KERNELS.get(format.target, "") for format in formats}


class Support:
    implementation: ClassVar[str]  # dotted name, imported by the ranks alone
    capturable: ClassVar[bool] = True  # in a CUDA graph
    library: ClassVar[Library | None] = None  # beyond torch and Triton
    Options: ClassVar[type[Struct]] = Section  # the keys of its own, as a msgspec struct
    mechanisms: ClassVar[Collection[str]] = ()  # those of `MECHANISMS` that it implements

    @classmethod
    def why_unsupported(cls, needs: Needs) -> str | None:
        """The reason that this backend cannot run, or None if it can."""
        return None


class Triton(Support):
    MIN_SM = 80

    @classmethod
    def why_unsupported(cls, needs: Needs) -> str | None:
        if needs.hardware.gpu is None:
            return "needs a CUDA GPU"
        return needs.hardware.why_older_than(cls.MIN_SM)


class TritonOps(Triton):
    implementation = "partita_kernels.ops.TritonOps"


class TorchOps(Support):
    implementation = "partita_kernels.ops.TorchOps"


def _paged(needs: Needs) -> list[Paged]:
    return [c for c in needs.architecture.caches(Shard()).values() if isinstance(c, Paged)]


def _why_wrong_sizes(needs: Needs, allowed: Mapping[str, Sequence[int]]) -> str | None:
    for cache in _paged(needs):
        sizes = {"head_dim": cache.head_dim}
        if head := cache.latent:
            sizes = {
                "kv_lora_rank": cache.head_dim,
                "qk_nope_head_dim": head.plain_dim,
                "qk_rope_head_dim": head.rope_dim,
                "v_head_dim": head.value_dim,
            }
        for key, size in sizes.items():
            if size not in (known := allowed[key]):
                wanted = f"up to {known[-1]}" if isinstance(known, range) else f"in {known}"
                return f"needs a {key} {wanted}, and the model's is {size}"
    return None


def _why_wrong_dtype(needs: Needs) -> str | None:
    return None if needs.dtype == "bfloat16" else f"needs dtype=bfloat16, not {needs.dtype}"


def _why_not_hopper(needs: Needs) -> str | None:
    gpu = needs.hardware.gpu
    if gpu and gpu.sm != HOPPER:
        return f"needs sm_{HOPPER}, and the {gpu.name} is sm_{gpu.sm}"
    return None


class TritonAttention(Triton):
    implementation = "partita_kernels.attention.paged.Backend"
    mechanisms = EVERY_MECHANISM
    SIZES = dict.fromkeys(
        ("head_dim", "kv_lora_rank", "qk_nope_head_dim", "qk_rope_head_dim", "v_head_dim"),
        range(1, 513),
    )

    @classmethod
    def why_unsupported(cls, needs: Needs) -> str | None:
        return super().why_unsupported(needs) or _why_wrong_sizes(needs, cls.SIZES)


class FlashInferAttention(Triton):
    implementation = "partita_kernels.attention.flashinfer.Backend"
    library = FLASHINFER
    NO_SPECULATION = "plans by exact lengths, which only the device knows under speculation"
    SIZES = {
        "head_dim": (64, 128, 256),
        "kv_lora_rank": (512,),
        "qk_nope_head_dim": (128,),
        "qk_rope_head_dim": (64,),
        "v_head_dim": (128,),
    }

    @classmethod
    def why_unsupported(cls, needs: Needs) -> str | None:
        latent = any(cache.latent for cache in _paged(needs))
        return (
            super().why_unsupported(needs)
            or _why_wrong_dtype(needs)
            or _why_wrong_sizes(needs, cls.SIZES)
            or (_why_not_hopper(needs) if latent else None)
            or ("cannot read an FP8 cache; use cache.dtype=auto" if needs.fp8_cache else None)
            or (cls.NO_SPECULATION if needs.speculation else None)
        )


class TorchAttention(Support):
    implementation = "partita_kernels.attention.reference.Backend"
    mechanisms = EVERY_MECHANISM
    capturable = False


def _why_wrong_format(
    needs: Needs, *, only: Collection[str] = (), never: Collection[str] = ()
) -> str | None:
    for name in sorted(needs.expert_formats):
        if name in never or (only and name not in only):
            others = f"; it runs quant={' or '.join(only)}" if only else ""
            return f"cannot run experts in quant={name}{others}"
    return None


def _why_ungated(needs: Needs) -> str | None:
    gated = all(moe.expert(0).gated for moe in needs.architecture.moe_layers)
    return None if gated else "cannot run experts that have no gate"


def _why_misaligned(needs: Needs, hidden_unit: int, width_unit: int) -> str | None:
    ranks = 1 if needs.parallel.expert_parallel else needs.parallel.tp
    for moe in needs.architecture.moe_layers:
        if moe.expert_inputs % hidden_unit or moe.width % (width_unit * ranks):
            return (
                f"needs experts in multiples of {hidden_unit} by {width_unit}, and a rank's are "
                f"{moe.expert_inputs} by {moe.width // ranks}"
            )
    return None


class TritonMoe(Triton):
    implementation = "partita_kernels.moe.fused.Backend"
    mechanisms = EVERY_MECHANISM

    @classmethod
    def why_unsupported(cls, needs: Needs) -> str | None:
        never = ("torchao", NVFP4_W4A4)
        return super().why_unsupported(needs) or _why_wrong_format(needs, never=never)


class TritonKernelsMoe(Triton):
    implementation = "partita_kernels.moe.ogs.Backend"
    library = TRITON_KERNELS
    mechanisms = ("expert_biases", "clamped_swiglu")
    MXFP4_MULTIPLES = (64, 32)  # of the hidden size and the experts' width

    @classmethod
    def why_unsupported(cls, needs: Needs) -> str | None:
        if (why := super().why_unsupported(needs)) or not needs.expert_formats:
            return why
        why = _why_wrong_format(needs, only=[UNQUANTIZED, "mxfp4"])
        why = why or _why_wrong_dtype(needs) or _why_ungated(needs)
        if why or "mxfp4" not in needs.expert_formats:
            return why
        why = _why_not_hopper(needs) or _why_misaligned(needs, *cls.MXFP4_MULTIPLES)
        return why and f"with quant=mxfp4 {why}"


class CutlassMoe(Triton):
    implementation = "partita_kernels.moe.cutlass.experts.Backend"
    library = FLASHINFER
    MULTIPLES = {UNQUANTIZED: 8, "fp8_block": 128}  # of the hidden size and the experts' width

    @classmethod
    def why_unsupported(cls, needs: Needs) -> str | None:
        # The W4A4 format checks the GPU and the shapes, and makes the call to FlashInfer.
        why = super().why_unsupported(needs) or _why_ungated(needs)
        if why or needs.expert_formats <= {NVFP4_W4A4}:
            return why
        unit = max(cls.MULTIPLES.get(name, 1) for name in needs.expert_formats)
        return (
            _why_wrong_format(needs, only=cls.MULTIPLES)
            or _why_not_hopper(needs)
            or _why_wrong_dtype(needs)
            or _why_misaligned(needs, unit, unit)
        )


class TorchMoe(Support):
    implementation = "partita_kernels.moe.reference.Backend"
    mechanisms = EVERY_MECHANISM
    capturable = False

    @classmethod
    def why_unsupported(cls, needs: Needs) -> str | None:
        return _why_wrong_format(needs, never=[NVFP4_W4A4])


class TritonSampler(Triton):
    implementation = "partita_kernels.sampling.fused.Backend"


class FlashInferSampler(Triton):
    implementation = "partita_kernels.sampling.flashinfer.Backend"
    library = FLASHINFER


class TorchSampler(Support):
    implementation = "partita_kernels.sampling.reference.Backend"


class TritonLora(Triton):
    implementation = "partita_kernels.lora.fused.Backend"


class FlashInferLora(Triton):
    implementation = "partita_kernels.lora.flashinfer.Backend"
    library = FLASHINFER

    @classmethod
    def why_unsupported(cls, needs: Needs) -> str | None:
        return super().why_unsupported(needs) or _why_wrong_dtype(needs)


class TorchLora(Support):
    implementation = "partita_kernels.lora.reference.Backend"
    capturable = False


@dataclass(frozen=True)
class Chosen:
    backend: Backend
    capturable: bool
    reason: str


def _why_lacking(group: str, support: type[Support], model: Architecture) -> str | None:
    by_group: dict[str, Sequence[LayerSpec]]
    by_group = {"attention": model.attentions, "moe": model.moe_layers}
    layers = by_group.get(group, ())
    lacking = {name for spec in layers for name in spec.mechanisms} - set(support.mechanisms)
    names = " or ".join(MECHANISMS.get(name, name) for name in sorted(lacking))
    return f"does not implement {names}, which this model has" if lacking else None


def choose_backend(group: str, option: Option, known: Mapping[str, Option], needs: Needs) -> Chosen:
    """An explicit option is obeyed or refused. `auto` takes the first that works."""
    if unknown := [name for name in option.prefer if name not in known]:
        raise ConfigError(f"{group}.prefer names {unknown[0]}; options: {', '.join(known)}")
    if option.prefer:
        own_keys(group, option, Section)
    refusals = []
    for candidate in [known[name] for name in option.prefer] or [option]:
        support: type[Support] = declared(group, candidate)
        options = own_keys(group, candidate, support.Options)
        if why := (
            _why_lacking(group, support, needs.architecture)
            or support.why_unsupported(replace(needs, options=options))
            or (support.library and support.library.why_unusable())
        ):
            refusals.append(f"{group}={candidate.name} {why}")
            continue
        reason = "; ".join(refusals) or ("the first choice" if option.prefer else AS_CONFIGURED)
        backend = Backend(candidate.name, support.implementation, options)
        return Chosen(backend, support.capturable, reason)
    raise ConfigError("; ".join(refusals))


def choose_ops(needs: Needs) -> Chosen:
    if why := TritonOps.why_unsupported(needs):
        return Chosen(Backend("torch", TorchOps.implementation), True, f"triton {why}")
    return Chosen(Backend("triton", TritonOps.implementation), True, "the first choice")
