"""Which format the weights take in memory, given `quant` and the checkpoint."""

from framework.architecture import Architecture, Projection
from framework.config.schema import Config
from framework.errors import ConfigError
from framework.planner.declarations import declared
from framework.planner.formats import Format
from framework.planner.hardware import Hardware
from framework.planner.plan import Quantization
from framework.planner.source import Source
from framework.planner.weights import distinct_weights


def choose_quantization(
    config: Config, source: Source, hardware: Hardware, dtype: str
) -> tuple[Quantization, type[Format], str]:
    """The choice, the format's declaration, and the reason."""
    option, stored = config.quant, source.stored
    asked = option.scheme
    if option.target is None:
        option = config.catalog.quant[stored.format]
    as_stored = option.name == stored.format
    reason = "as the checkpoint is" if as_stored else f"converted from {stored.format} on load"
    calibrated = as_stored and stored.has_input_scales and not source.checkpoint.random_weights
    format: type[Format] = declared("quant", option)
    label = f"quant={option.name}" + (f" quant.scheme={asked}" if asked else "")
    if asked and asked not in format.schemes:
        raise ConfigError(f"{label}: use quant.scheme={' or '.join((*format.schemes, 'null'))}")
    if asked:
        format = format.schemes[asked]
    elif calibrated:
        format = format.schemes.get("static", format)
    quantization = Quantization(
        name=option.name,
        target=format.implementation,
        stored=stored.format,
        skip=stored.skip if as_stored else (),
    )
    why = format.why_unsupported(hardware) or _misfit(format, quantization, source.architecture)
    if dtype not in format.dtypes:
        why = why or f"does not run in {dtype}; use dtype={format.dtypes[0]}"
    if format.needs_input_scales and not calibrated:
        why = why or f"needs a {option.name} checkpoint with input scales; use quant.scheme=null"
    if why:
        raise ConfigError(f"{label} ({reason}) {why}")
    return quantization, format, ", ".join(filter(None, (reason, format.remark)))


def _misfit(
    format: type[Format], quantization: Quantization, architecture: Architecture
) -> str | None:
    rows, columns = format.multiples
    if rows == columns == 1:
        return None
    for weight, _ in distinct_weights(architecture):
        if not isinstance(weight, Projection):
            continue
        if (weight.outputs % rows or weight.inputs % columns) and quantization.applies_to(weight):
            return (
                f"needs matrices in multiples of [{rows}, {columns}], and {weight.name} "
                f"is [{weight.outputs}, {weight.inputs}]"
            )
    return None
