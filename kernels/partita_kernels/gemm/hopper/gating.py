"""The gated activation that ends a GEMM."""

from triton.experimental import gluon
from triton.experimental.gluon import language as gl

from partita_kernels.activation.fused import activate_gated


@gluon.jit
def gated(gate: gl.tensor, up: gl.tensor, ACTIVATION: gl.constexpr) -> gl.tensor:
    if ACTIVATION == "silu":  # Triton's care for denormals would double the work after the loop
        return gate * up * gl.inline_asm_elementwise(
            "mul.f32 $0, $1, 0fBFB8AA3B; ex2.approx.ftz.f32 $0, $0;"  # the factor is -log2(e)
            "add.f32 $0, $0, 0f3F800000; rcp.approx.ftz.f32 $0, $0;",
            "=f,f", [gate], gl.float32, True, 1,
        )  # fmt: skip
    else:
        return activate_gated(gate, up, ACTIVATION)
