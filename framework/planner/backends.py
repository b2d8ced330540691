"""What each backend supports, declared without importing its library."""

from collections.abc import Iterator, Mapping
from dataclasses import dataclass
from typing import ClassVar

from framework.architecture import Architecture, LatentAttention
from framework.config.schema import Option
from framework.errors import ConfigError
from framework.planner.declarations import declared
from framework.planner.hardware import Hardware
from framework.planner.plan import Backend, Quantization


@dataclass(frozen=True, kw_only=True)
class Needs:
    """What a backend is asked to run."""

    architecture: Architecture
    hardware: Hardware
    dtype: str
    quantization: Quantization
    page_size: int


class Support:
    implementation: ClassVar[str]  # dotted name, imported by the ranks alone
    capturable: ClassVar[bool] = True  # in a CUDA graph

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
    implementation = "framework.layers.ops.TritonOps"


class TorchOps(Support):
    implementation = "framework.layers.ops.TorchOps"


class TritonAttention(Triton):
    implementation = "kernels.attention.paged"
    HEAD_SIZES = (16, 32, 64, 128, 256)
    LATENT_SIZES = (*HEAD_SIZES, 512)

    @classmethod
    def why_unsupported(cls, needs: Needs) -> str | None:
        return super().why_unsupported(needs) or next(cls._wrong_sizes(needs.architecture), None)

    @classmethod
    def _wrong_sizes(cls, architecture: Architecture) -> Iterator[str]:
        for attention in architecture.attentions:
            if isinstance(attention, LatentAttention):
                sizes = {
                    "kv_lora_rank": attention.latent_dim,
                    "qk_nope_head_dim": attention.plain_dim,
                    "qk_rope_head_dim": attention.rope_dim,
                    "v_head_dim": attention.value_dim,
                }
            else:
                sizes = {"head_dim": attention.head_dim}
            for key, size in sizes.items():
                allowed = cls.LATENT_SIZES if key == "kv_lora_rank" else cls.HEAD_SIZES
                if size not in allowed:
                    yield f"needs a {key} in {allowed}, and the model's is {size}"


class TorchAttention(Support):
    implementation = "kernels.attention.reference"
    capturable = False


class TritonMoe(Triton):
    implementation = "kernels.moe.fused"


class TorchMoe(Support):
    implementation = "kernels.moe.reference"
    capturable = False


class TritonSampler(Triton):
    implementation = "kernels.sampling.fused"


class TorchSampler(Support):
    implementation = "kernels.sampling.reference"


@dataclass(frozen=True)
class Chosen:
    backend: Backend
    capturable: bool
    reason: str


def choose_backend(group: str, option: Option, known: Mapping[str, Option], needs: Needs) -> Chosen:
    """An explicit option is obeyed or refused. `auto` takes the first that works."""
    if unknown := [name for name in option.prefer if name not in known]:
        raise ConfigError(f"{group}.prefer names {unknown[0]}; options: {', '.join(known)}")
    refusals = []
    for candidate in [known[name] for name in option.prefer] or [option]:
        support: type[Support] = declared(group, candidate)
        if why := support.why_unsupported(needs):
            refusals.append(f"{group}={candidate.name} {why}")
            continue
        reason = "; ".join(refusals) or ("the first choice" if option.prefer else "as configured")
        return Chosen(Backend(candidate.name, support.implementation), support.capturable, reason)
    raise ConfigError("; ".join(refusals))


def choose_ops(needs: Needs) -> Chosen:
    if why := TritonOps.why_unsupported(needs):
        return Chosen(Backend("torch", TorchOps.implementation), True, f"triton {why}")
    return Chosen(Backend("triton", TritonOps.implementation), True, "the first choice")
