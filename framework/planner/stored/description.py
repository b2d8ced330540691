"""What is known of a checkpoint's formats before its tensors are read."""

import re
from collections.abc import Mapping
from dataclasses import dataclass, replace
from typing import Any, NamedTuple, NoReturn

from framework.planner.formats import GROUPS
from framework.planner.plan import UNQUANTIZED
from framework.planner.storage import IntegerForm, Packer, Storage
from framework.spec.wrappers import DECODER

Settings = Mapping[str, Any]


class NamedForm(NamedTuple):
    format: str
    scheme: str | None = None


Form = NamedForm | IntegerForm
PLAIN = NamedForm(UNQUANTIZED)


@dataclass(frozen=True)
class Stored:
    form: Form = PLAIN
    skip: tuple[str, ...] = ()  # regular expressions for the modules that are not quantised
    has_input_scales: bool = False  # activations were calibrated
    mixed: tuple[tuple[str, Form], ...] = ()  # expressions for the modules in forms of their own
    packer: Packer = "compressed-tensors"
    prefix: str = DECODER  # of the decoder's names, which the expressions are written in
    head: Form = PLAIN
    foreign_cache: str | None = None  # what its KV scales were calibrated for, if that is not FP8

    @property
    def format(self) -> str:
        return self.form.format

    @property
    def scheme(self) -> str | None:
        return self.form.scheme

    def with_head(self, module: str | None) -> "Stored":
        """`module` is the head's name if its tensors are quantised. Settings may not say: many
        leave it unquantised without listing it."""
        if module is None:
            return replace(self, head=PLAIN)
        if self.head != PLAIN:
            return self
        own = (form for pattern, form in self.mixed if re.fullmatch(pattern, module))
        return replace(self, head=next(own, self.form))

    @property
    def storage(self) -> Storage:
        head = [self.head] * (self.head != PLAIN)
        forms = dict.fromkeys((self.form, *(form for _, form in self.mixed), *head))
        integers = tuple(form for form in forms if isinstance(form, IntegerForm))
        return Storage(tuple(form.format for form in forms), self.packer, integers)


class Unsupported(Exception):
    pass


def refuse(found: str, detail: str = "Partita does not run that yet") -> NoReturn:
    raise Unsupported(f"{found}; {detail}")


def integer_form(bits: int, group: int | None, asymmetric: bool, act_order: bool) -> IntegerForm:
    group = 0 if group in (None, -1) else group
    if bits not in (4, 8):
        refuse(f"has {bits}-bit integers", "only 4 and 8 bits are supported")
    if group is None or group not in GROUPS:
        refuse(f"has groups of {group}", "only 32, 64, 128 and whole rows are supported")
    return IntegerForm(bits, group, asymmetric, act_order and group > 0)


def narrowest(forms: list[Form]) -> Form:
    """The form that names a checkpoint with several: a 4-bit one, if there is any."""
    return min(forms, key=lambda form: form.format not in ("nvfp4", "mxfp4", "w4a16"))
