"""The small kernels that every layer uses, as two sets with the same signatures."""

from importlib import import_module
from types import ModuleType
from typing import ClassVar


class Ops:
    _variant: ClassVar[str]
    reads_on_host: ClassVar[bool] = False  # some operations do, which no CUDA graph can hold

    def __init__(self) -> None:
        self.modules: dict[str, ModuleType] = {}  # by operation: all that are in use
        self.activation = self.module("activation")
        self.adjustments = self.module("adjustments")
        self.embedding = self.module("embedding")
        self.activation_quant = self.module("activation_quant")
        self.gemm = self.module("gemm")
        self.logprobs = self.module("logprobs")
        self.ngram = self.module("ngram")
        self.norm = self.module("norm")
        self.pages = self.module("pages")
        self.prefetch = self.module("prefetch")
        self.recurrent = self.module("recurrent")
        self.rope = self.module("rope")
        self.routing = self.module("routing")

    def module(self, operation: str) -> ModuleType:
        # By name, so that a machine without Triton never imports it.
        self.modules[operation] = import_module(f"partita_kernels.{operation}.{self._variant}")
        return self.modules[operation]


class TorchOps(Ops):
    _variant = "reference"
    reads_on_host = True


class TritonOps(Ops):
    _variant = "fused"
