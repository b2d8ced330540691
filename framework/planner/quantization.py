"""Which format the weights take in memory, given `quant` and the checkpoint."""

import re

from msgspec import structs

from framework.architecture import Architecture, Projection
from framework.config.schema import Config, Option
from framework.errors import ConfigError
from framework.planner.declarations import declared
from framework.planner.formats import Format
from framework.planner.hardware import Hardware
from framework.planner.plan import PLAIN, UNQUANTIZED, Backend, Quantization
from framework.planner.source import Source
from framework.planner.stored.description import Stored
from framework.planner.stored.patterns import by_components
from framework.planner.weights import Layout, distinct_weights
from framework.spec.wrappers import HEAD


class _Formats:
    """Resolves formats and schemes, and remembers each one's declaration."""

    def __init__(self, config: Config, hardware: Hardware | None) -> None:
        self._catalog, self._hardware = config.catalog.quant, hardware
        self.declarations: dict[str, type[Format]] = {}

    def resolve(
        self, name: str, scheme: str | None = None, option: Option | None = None
    ) -> Backend:
        format: type[Format] = declared("quant", option or self._catalog[name])
        if scheme is None and self._hardware:
            scheme = format.scheme_on(self._hardware)
        if format.schemes:
            format = format.schemes[scheme or next(iter(format.schemes))]
        backend = Backend(name, format.implementation, format.options)
        self.declarations[backend.key] = format
        return backend

    def mixed(self, stored: Stored) -> tuple[tuple[str, Backend], ...]:
        return tuple(
            (pattern, self.resolve(form.format, form.scheme)) for pattern, form in stored.mixed
        )

    def stored_head(self, source: Source) -> Backend:
        form = source.stored.head
        if form.format == UNQUANTIZED or not _has_own_head(source):
            return PLAIN
        return self.resolve(form.format, form.scheme)

    def head(
        self, source: Source, modules: tuple[tuple[str, Backend], ...], usual: Backend
    ) -> Backend:
        head = next((format for pattern, format in modules if re.fullmatch(pattern, HEAD)), usual)
        if head.name == UNQUANTIZED or not _has_own_head(source):
            return PLAIN
        if not self.declarations[head.key].holds_head:
            raise ConfigError(f"quant.modules.{head.name} cannot hold {HEAD}; use another format")
        return self.resolve(head.name) if self.declarations[head.key].needs_input_scales else head


def _has_own_head(source: Source) -> bool:
    return isinstance(source.architecture, Architecture) and not source.architecture.tied_head


def stored_layout(config: Config, source: Source, dtype: str) -> Layout:
    """The weights as the checkpoint holds them."""
    formats, stored = _Formats(config, None), source.stored
    main = formats.resolve(stored.format, stored.scheme)
    quantization = Quantization(
        **structs.asdict(main),
        skip=stored.skip,
        mixed=formats.mixed(stored),
        prefix=stored.prefix,
        head=formats.stored_head(source),
    )
    return Layout(source.architecture, quantization, formats.declarations, dtype)


def choose_quantization(
    config: Config, source: Source, hardware: Hardware, dtype: str
) -> tuple[Layout, str]:
    """The choice, and the reason."""
    option, stored, formats = config.quant, source.stored, _Formats(config, hardware)
    if config.cache.dtype == "fp8" and stored.foreign_cache:
        raise ConfigError(
            f"cache.dtype=fp8: the checkpoint's KV scales are for {stored.foreign_cache}, and do "
            "not suit FP8; use cache.dtype=auto"
        )
    asked = option.scheme
    if option.target is None:
        option = config.catalog.quant[stored.format]
    as_stored = option.name == stored.format
    reason = "as the checkpoint is" if as_stored else f"converted from {stored.format} on load"
    calibrated = as_stored and stored.has_input_scales and not source.checkpoint.random_weights
    schemes = declared("quant", option).schemes
    label = f"quant={option.name}" + (f" quant.scheme={asked}" if asked else "")
    if asked and asked not in schemes:
        raise ConfigError(f"{label}: use quant.scheme={' or '.join((*schemes, 'null'))}")
    scheme = asked or (stored.scheme if as_stored else None)
    scheme = scheme or ("static" if calibrated and "static" in schemes else None)
    if as_stored and stored.scheme and scheme != stored.scheme:
        reason = f"converted from quant.scheme={stored.scheme} on load"
    main = formats.resolve(option.name, scheme, option)
    modules = tuple(
        (by_components(names), main if name == main.name else formats.resolve(name))
        for name, names in _module_formats(config, source).items()
    )
    head = formats.stored_head(source) if as_stored else PLAIN
    if head != PLAIN and stored.head == stored.form:  # it then follows quant.scheme
        head = main
    head = formats.head(source, modules, head)
    quantization = Quantization(
        **structs.asdict(main),
        scheme=scheme,
        stored=stored.format,
        storage=stored.storage,
        skip=stored.skip if as_stored else (),
        mixed=formats.mixed(stored) if as_stored else (),
        prefix=stored.prefix,
        modules=modules,
        head=head,
    )
    layout = Layout(source.architecture, quantization, formats.declarations, dtype)
    for format in quantization.formats:
        each = layout.formats[format.key]
        why = each.why_unsupported(hardware) or _misfit(format, layout)
        if dtype not in each.dtypes:
            why = why or f"does not run in {dtype}; use dtype={each.dtypes[0]}"
        if each.needs_input_scales and not calibrated:
            why = (
                why or f"needs a {format.name} checkpoint with input scales; use quant.scheme=null"
            )
        if why:
            by_user = format != main and format.name in (config.quant.modules or ())
            key = f"quant.modules.{format.name}" if by_user else f"{label} ({reason})"
            raise ConfigError(f"{key} {why}")
    if others := sorted({format.name for _, format in quantization.mixed} - {main.name}):
        reason += f", with some modules in {' and '.join(others)}"
    if head != PLAIN:
        reason += f", with the head in {head.name}"
    return layout, ", ".join(filter(None, (reason, layout.formats[main.key].remark)))


def _module_formats(config: Config, source: Source) -> dict[str, list[str]]:
    """`quant.modules`, once each name is a format and each pattern has found a matrix."""
    known = [name for name, option in config.catalog.quant.items() if option.target]
    for name, patterns in (config.quant.modules or {}).items():
        if name not in known:
            raise ConfigError(f"quant.modules.{name} is not a format; use {', '.join(known)}")
        weights = source.architecture.weights()
        modules = [w.name for w in weights if isinstance(w, Projection) and w.quantizable]
        for pattern in patterns:
            matches = re.compile(by_components([pattern])).fullmatch
            if any(map(matches, modules)) or (matches(HEAD) and _has_own_head(source)):
                continue
            if matches(HEAD):
                raise ConfigError(
                    f"quant.modules.{name}: this model has no {HEAD} apart from its embedding, "
                    f"which cannot be quantised; leave out {pattern}"
                )
            raise ConfigError(
                f"quant.modules.{name}: no matrix that can be quantised matches {pattern}; "
                f"use parts of a name such as {modules[0]}"
            )
    return config.quant.modules or {}


def _misfit(format: Backend, layout: Layout) -> str | None:
    rows, columns = layout.formats[format.key].multiples
    if rows == columns == 1:
        return None
    for weight, _ in distinct_weights(layout.architecture):
        if not isinstance(weight, Projection):
            continue
        ragged = weight.outputs % rows or weight.inputs % columns
        if ragged and layout.quantization.format_of(weight) == format:
            return (
                f"needs matrices in multiples of [{rows}, {columns}], and {weight.name} "
                f"is [{weight.outputs}, {weight.inputs}]"
            )
    return None
