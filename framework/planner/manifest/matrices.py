"""The tensors that make up one matrix, in each stored format."""

from collections.abc import Iterator

from framework.architecture import Projection
from framework.arithmetic import cdiv
from framework.planner.manifest.entries import (
    CODES,
    EXPONENT_TYPES,
    FLOAT_TYPES,
    GAINS,
    MATRIX_TYPES,
    SCALE_TYPES,
    SCALES,
    Entries,
    T,
    grid,
)
from framework.planner.storage import MX_BLOCK, NVFP4_BLOCK, IntegerForm


class MatrixEntries(Entries[T]):
    # These checks need the tensors' values, so only the loader implements them.
    def _check_no_bias(self, name: str) -> None: ...

    def _check_integers(self, projection: Projection, form: IntegerForm) -> None: ...

    def _check_gain(self, name: str) -> None: ...

    def _check_symmetric(self, name: str) -> None: ...

    def _check_projection(self, projection: Projection) -> Iterator[str]:
        module, outputs, inputs = projection.name, projection.outputs, projection.inputs
        if projection.bias and (self.has(f"{module}.bias") or not self._partial):
            yield self._expect(f"{module}.bias", (outputs,))
        if self._partial and not self.has(f"{module}.weight"):
            return
        if form := self._integer_form(projection):
            yield from self._expect_integers(projection, form)
            return
        name = self._spelt(module, CODES)
        dtype = self._dtype(self._entry(name).tensor)
        if self._is_fp4(projection):
            yield self._expect(name, (outputs, inputs // 2), ("uint8", "int8"))
        else:
            yield self._expect(name, (outputs, inputs), MATRIX_TYPES)
        if dtype in FLOAT_TYPES:
            return
        if self._is_microscaled(projection):
            groups = (outputs, cdiv(inputs, MX_BLOCK))
            yield self._expect(self._spelt(module, SCALES[::-1]), groups, EXPONENT_TYPES)
            return
        if self._is_fp4(projection):
            groups = (outputs, cdiv(inputs, NVFP4_BLOCK))
            yield self._expect(f"{module}.weight_scale", groups, ("float8_e4m3fn",))
            self._entry(gain := self._spelt(module, GAINS))
            self._check_gain(gain)
            yield gain
            return
        shapes: list[tuple[int, ...]] = [grid(projection)] if self._block_scales else []
        by_row = {"fp8", "w8a8_int8", "w8a16"} & set(self._storage.formats)
        if by_row or not (shapes and projection.quantizable):  # a head may have its own kind
            shapes += [(outputs, 1), (outputs,), (1,), (), (1, 1)]
        name = self._spelt(module, SCALES if self._block_scales else SCALES[::-1])
        shape = tuple(self._entry(name).tensor.shape)
        types = (*SCALE_TYPES, "uint8") if self._block_scales else SCALE_TYPES
        yield self._expect(name, shape if shape in shapes else shapes[0], types)
        if (name := f"{module}.weight_zero_point") in self._entries:
            self._check_symmetric(name)
            yield name

    def _is_fp4(self, projection: Projection) -> bool:
        """Two codes a byte. DeepSeek calls such bytes int8."""
        codes = self._entries[self._spelt(projection.name, CODES)].tensor
        halved = "mxfp4" in self._storage.formats and codes.shape[-1:] != (projection.inputs,)
        return self._dtype(codes) == "uint8" or (self._dtype(codes) == "int8" and halved)

    def _is_microscaled(self, projection: Projection) -> bool:
        formats, scales = set(self._storage.formats), self._spelt(projection.name, SCALES[::-1])
        if self._is_fp4(projection):
            return "mxfp4" in formats and self._spelt(projection.name, GAINS) not in self._entries
        if "mxfp8" not in formats:
            return False
        groups = (projection.outputs, cdiv(projection.inputs, MX_BLOCK))
        return formats == {"mxfp8"} or self._entry(scales).tensor.shape == groups

    def _integer_names(self, projection: Projection) -> list[str]:
        return [f"{projection.name}.{suffix}" for suffix in self._storage.integer_suffixes]

    def _integer_form(self, projection: Projection) -> IntegerForm | None:
        """Of the forms that the checkpoint declares, the one that these tensors fit best."""
        names = self._integer_names(projection)
        if names[0] not in self._entries or self._dtype(self._entries[names[0]].tensor) != "int32":
            return None
        found = [
            self._entries[name].tensor.shape if name in self._entries else None for name in names
        ]

        def fit(form: IntegerForm) -> tuple[bool, ...]:
            codes, scales, zeros, groups = (
                a == b
                for a, b in zip(found, self._storage.integer_shapes(form, projection), strict=True)
            )
            return codes, scales, groups == form.act_order, zeros == form.asymmetric

        return max(self._storage.integers, key=fit, default=None)

    def _expect_integers(self, projection: Projection, form: IntegerForm) -> Iterator[str]:
        has_zeros = form.asymmetric or self._storage.packer != "compressed-tensors"
        for name, shape, types, needed in zip(
            self._integer_names(projection),
            self._storage.integer_shapes(form, projection),
            (("int32",), FLOAT_TYPES, ("int32",), ("int32", "int64")),
            (True, True, has_zeros, form.act_order),
            strict=True,
        ):
            if needed or name in self._entries:
                yield self._expect(name, shape, types)
        self._check_integers(projection, form)
        if not projection.bias and (name := f"{projection.name}.bias") in self._entries:
            self._check_no_bias(name)  # AutoGPTQ writes one of zeros for every layer
            yield name
