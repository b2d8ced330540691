"""The interpreter accepts code that the compiler does not, so compile for an H100 without one."""

import os
import subprocess
import sys

import pytest
import torch


def compile_for_hopper(overrides):
    """Compile every kernel of this config, and return (name, shared bytes) for each."""
    import triton
    from triton.backends.compiler import GPUTarget

    from framework.config.compose import compose
    from framework.factory.model import build_runner
    from framework.parallel.group import Group
    from framework.planner.planning import check
    from framework.runner.warm_up import rehearse
    from kernels.launch import rehearsal

    class Driver:
        get_current_device = get_current_stream = staticmethod(lambda *_: 0)
        get_current_target = staticmethod(lambda: GPUTarget("cuda", 90, 32))

    triton.runtime.driver.set_active(Driver())
    plan = check(compose(["hardware=h100", "model.weights=random", *overrides])).plan
    runner = build_runner(plan, torch.device("meta"), Group(), padded=True)
    with rehearsal() as kernels:
        rehearse(runner)
    return [(kernel.name, kernel.metadata.shared) for kernel in kernels]


@pytest.mark.skipif(torch.cuda.is_available(), reason="the GPU suite runs the real thing")
@pytest.mark.parametrize(
    "overrides",
    [
        "model=deepseek_lite quant=w8a8_int8 scheduler.max_batch_tokens=16 scheduler.max_running=1",
        pytest.param("model=deepseek_lite quant=w8a8_int8", marks=pytest.mark.slow),
        pytest.param("model=qwen3_30b_a3b quant=fp8_block", marks=pytest.mark.slow),
        pytest.param("model=qwen3_8b", marks=pytest.mark.slow),
        pytest.param("model=qwen3_0_6b lora=triton speculative=ngram", marks=pytest.mark.slow),
    ],
)
def test_kernels_compile_and_fit_in_shared_memory(overrides):
    environment = os.environ | {"TRITON_INTERPRET": "0", "PYTHONPATH": os.getcwd()}
    command = [sys.executable, __file__, *overrides.split()]
    run = subprocess.run(command, env=environment, capture_output=True, text=True)
    assert run.returncode == 0, run.stderr[-3000:]
    kernels = [line.split() for line in run.stdout.splitlines()]
    assert {"_flash", "_dense", "_draw"} <= {name for name, _ in kernels}
    assert max(int(shared) for _, shared in kernels) <= 227 * 1024


if __name__ == "__main__":
    for name, shared in compile_for_hopper(sys.argv[1:]):
        print(name, shared)
