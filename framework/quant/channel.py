"""8-bit weights with a scale an output channel, and activations with a scale a token."""

from framework.quant.scaled import Scaled


class Int8(Scaled):
    encoding = "int8"


class Fp8(Scaled):
    encoding = "fp8"
