"""One of the `Compilers`. It holds no GPU memory, and ends when its input does."""

import os
import sys
from contextlib import suppress

import msgspec
import torch
from triton.backends.nvidia.driver import CudaLauncher

from framework.files import triton_folder
from framework.tuning.jobs import Job, compile_kernels
from partita_kernels.cache_folder import use_cache_folder
from partita_kernels.compiling import compile_for


def _compile(job: Job) -> None:
    compile_for(job.gpu)
    weights = job.gemm.weights(torch.device("meta"))
    for kernel in compile_kernels(lambda: weights.operands(job.tokens).run(job.tiles)):
        if kernel.metadata.shared > job.gpu.shared_bytes:
            raise MemoryError(f"needs {kernel.metadata.shared} bytes of shared memory")
        with suppress(Exception):  # only saves the parent a run of the C compiler
            CudaLauncher(kernel.src, kernel.metadata)


def main() -> None:
    answers = os.fdopen(os.dup(1), "w", buffering=1)
    os.dup2(2, 1)  # Triton prints when ptxas fails
    use_cache_folder(triton_folder(sys.argv[1]))
    for line in sys.stdin.buffer:
        try:
            _compile(msgspec.json.decode(line, type=Job))
            answer = ""
        except Exception as error:
            answer = f"{type(error).__name__}: {' '.join(str(error).split())[-200:]}"
        print(answer, file=answers)


if __name__ == "__main__":
    main()
