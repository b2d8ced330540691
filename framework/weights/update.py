"""New weights for a running model, checked before any is written."""

from collections.abc import Mapping
from pathlib import Path

import safetensors.torch
import torch
from msgspec import structs
from torch import Tensor

from framework.architecture import Architecture, Projection
from framework.checkpoint import fetch_metadata, read_json, stored_tensors
from framework.control import CheckWeights, TensorSpec
from framework.errors import CheckpointError
from framework.planner.companions import as_running
from framework.planner.plan import Plan
from framework.planner.settings import read_settings
from framework.planner.stored import recognize
from framework.spec.rope import SERVED_LENGTH
from framework.weights import cache_scales
from framework.weights.checkpoint import FLOAT_TYPES, CheckpointSource, map_checkpoint


def from_disk(plan: Plan, architecture: Architecture, update: CheckWeights) -> CheckpointSource:
    folder = fetch_metadata(update.path, update.revision)
    config = read_settings(
        read_json(folder / "config.json"),
        update.config_overrides,
        plan.checkpoint.config.get(SERVED_LENGTH),
    )
    config = as_running(config, plan.checkpoint.config)
    tensors = map_checkpoint(update.path, update.revision, architecture)
    stored = recognize(config, {}, stored_tensors(folder), str(folder))
    source = CheckpointSource(architecture, tensors, stored.storage)
    _check_config(plan, architecture, config, folder)
    _check_values(plan, architecture, source)
    return source


def from_tensors(
    plan: Plan, architecture: Architecture, tensors: Mapping[str, Tensor]
) -> CheckpointSource:
    if plan.quantization.scheme == "w4a4":
        raise CheckpointError(
            "NVFP4 with 4-bit activations takes only whole checkpoints; update from disk, or "
            "start with quant.scheme=w4a16"
        )
    storage = plan.quantization.storage
    if any(form.act_order for form in storage.integers) and (
        plan.quantization.name == plan.quantization.stored
    ):
        raise CheckpointError(
            "weights in act order take only whole checkpoints, since matrices that run together "
            "share one order; update from disk"
        )
    if any(name.endswith(".weight_scale_inv") for name in tensors):
        storage = structs.replace(storage, formats=(*storage.formats, "fp8_block"))
    named = ((name, tensor, "the update") for name, tensor in tensors.items())
    source = CheckpointSource(architecture, named, storage, partial=True)
    _check_values(plan, architecture, source)
    return source


def read_tensors(data: bytes) -> dict[str, Tensor]:
    try:
        tensors = safetensors.torch.load(data)
    except (safetensors.SafetensorError, KeyError, ValueError) as error:
        raise CheckpointError(
            f"the tensors are not safetensors bytes ({error}); use safetensors.torch.save, since "
            "pickles are never read"
        ) from None
    if not tensors:
        raise CheckpointError("the update holds no tensors")
    return tensors


def stand_ins(specs: list[TensorSpec]) -> dict[str, Tensor]:
    """Tensors of these types and shapes that take no memory, and whose values pass every check."""
    tensors = {}
    for spec in specs:
        dtype = vars(torch).get(spec.dtype.removeprefix("torch."))
        try:
            if not isinstance(dtype, torch.dtype):
                raise TypeError("torch has no such type")
            zero = spec.name.endswith(("zero_point", *cache_scales.SUFFIXES))
            value = torch.full((), int(not zero), dtype=dtype)
            tensors[spec.name] = value.expand(spec.shape)
        except (RuntimeError, TypeError) as error:
            raise CheckpointError(
                f"{spec.name} cannot be {spec.dtype} of the shape {list(spec.shape)} "
                f"({str(error).splitlines()[0]})"
            ) from None
    return tensors


def _check_config(
    plan: Plan, architecture: Architecture, config: dict[str, object], folder: Path
) -> None:
    """Tensors of the right shapes may yet belong to a model with another rope or routing."""
    ours = plan.checkpoint.config
    try:
        same = structs.replace(plan.checkpoint, config=config).architecture() == architecture
    except (TypeError, AttributeError, LookupError, ArithmeticError, ValueError):
        same = False
    if not same or config.get("model_type") != ours.get("model_type"):
        keys = sorted(key for key in {*ours, *config} if ours.get(key) != config.get(key))
        raise CheckpointError(
            f"{folder / 'config.json'} describes another model than the one that runs; "
            f"they differ in {', '.join(keys)}"
        )


def _check_values(plan: Plan, architecture: Architecture, source: CheckpointSource) -> None:
    """What loading would only find once it had begun to write."""
    if plan.cache.fp8:
        cache_scales.check_covered(architecture, source.entries, plan.cache.scales)
    quantization = plan.quantization
    # These schemes cannot be made from plain weights: they need the ranges of their inputs.
    static, blackwell = (quantization.scheme == scheme for scheme in ("static", "w4a4"))
    for weight in architecture.weights():
        if not (isinstance(weight, Projection) and source.has(f"{weight.name}.weight")):
            continue
        stored = source.matrix(weight, range(weight.outputs), range(weight.inputs))
        calibrated = stored.input_scale is not None and stored.values.dtype not in FLOAT_TYPES
        needs_range = blackwell or (static and ".experts." not in weight.name)
        if (
            needs_range
            and quantization.format_of(weight).target == quantization.target
            and not calibrated
        ):
            raise CheckpointError(
                f"{weight.name} comes without codes and an input scale, which the running format "
                f"needs; send those, or start with quant.scheme={'dynamic' if static else 'w4a16'}"
            )
