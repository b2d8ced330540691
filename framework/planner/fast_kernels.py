"""Which of the fast kernels a plan goes without, and why."""

from collections.abc import Iterator

from framework.architecture import Architecture, Paged, Shard
from framework.planner.hardware import HOPPER, Hardware
from framework.planner.plan import Plan
from framework.planner.toolchain import triton_release
from framework.planner.weights import Layout

GLUON_RELEASES = ("3.6", "3.8", "3.9")  # as in the kernels, which the planner may not import
PIPELINED_HEADS, PIPELINED_KEYS = (64, 128), 64
PIPELINED_LATENTS = {(256, 64), (512, 64)}  # with the rope part


def kernels_off(plan: Plan, layout: Layout, hardware: Hardware) -> Iterator[str]:
    model = layout.architecture
    if hardware.gpu is None:
        return
    if plan.ops.name != "triton":
        yield f"Every Triton kernel is off: {plan.reasons['ops']}"
        return
    for group, backend in (("attention", plan.attention), ("moe", plan.moe)):
        if backend.name == "torch" and (group == "attention" or model.moe_layers):
            yield f"The fast {group} kernels are off, since {group}=torch: {plan.reasons[group]}"
    if not plan.cuda_graphs:
        yield f"CUDA graphs are off: {plan.reasons['cuda_graphs']}"
    if why := hardware.why_older_than(HOPPER):
        yield f"TMA loads and overlapped launches are off: each {why}"
    no_gluon = _why_no_gluon(plan, hardware)
    if no_gluon and any(layout.formats[each.key].pipelined for each in plan.quantization.formats):
        yield f"The pipelined GEMMs are off: {no_gluon}"
    paged = [cache for cache in model.caches(Shard()).values() if isinstance(cache, Paged)]
    caches = [cache for cache in paged if cache.attended and not (cache.latent and cache.top_k)]
    if caches and plan.attention.name == "triton":
        if why := no_gluon or _why_not_pipelined(plan, model, caches):
            yield f"Pipelined prefill attention is off: {why}"
        elif any("chunks" in spec.mechanisms for spec in model.attentions):
            yield "Pipelined prefill attention is off in the layers that attend in chunks"
    latents = [cache for cache in paged if cache.attended and cache.latent]
    if latents and plan.attention.name == "triton":
        # Sparse attention's tiles add up in one order as they are.
        why = _why_no_gluon(plan, hardware, invariant=all(cache.top_k for cache in latents))
        if why := why or _why_not_latents(plan, latents):
            yield f"Pipelined MLA in the latent space is off: {why}"


def _why_no_gluon(plan: Plan, hardware: Hardware, invariant: bool = False) -> str | None:
    if hardware.gpu and hardware.gpu.sm != HOPPER:
        return f"the kernels are for sm_{HOPPER}, and the {hardware.name} is sm_{hardware.gpu.sm}"
    if (release := triton_release()) and release not in GLUON_RELEASES:
        return (
            f"the kernels need Triton {' or '.join(GLUON_RELEASES)}, and {release} is installed; "
            "scripts/install gives a tested stack"
        )
    if plan.deterministic and not invariant:
        return "deterministic=true adds up in one order, which those kernels do not"
    return "the kernels need a 16-bit dtype" if plan.dtype == "float32" else None


def _why_not_pipelined(plan: Plan, model: Architecture, caches: list[Paged]) -> str | None:
    caches = [cache for cache in caches if not cache.latent]  # expanded keys lie in no page
    if not caches:
        return None
    if plan.cache.page_size < PIPELINED_KEYS:
        return f"it needs cache.page_size={PIPELINED_KEYS} or more"
    if odd := [cache.head_dim for cache in caches if cache.head_dim not in PIPELINED_HEADS]:
        return f"it needs heads of 64 or 128, and the model has heads of {odd[0]}"
    if any(cache.value_dim for cache in caches):
        return "it needs values as wide as the keys"
    if any(spec.soft_cap for spec in model.attentions):
        return "it cannot cap the scores, as this model does"
    return None


def _why_not_latents(plan: Plan, caches: list[Paged]) -> str | None:
    if plan.cache.fp8:
        return "it needs a 16-bit cache"
    widths = {(cache.head_dim, cache.latent.rope_dim) for cache in caches if cache.latent}
    if odd := widths - PIPELINED_LATENTS:
        return "it needs a latent of 256 or 512 and 64 for rope, not {} and {}".format(*min(odd))
    return None
