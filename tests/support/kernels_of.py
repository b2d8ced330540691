"""Which kernels a model launches, and which of them its first start compares."""

import json

import torch
from msgspec.structs import replace

from framework.factory.model import build_runner
from framework.parallel.group import Group
from framework.planner.plan import Backend
from framework.runner.startup import kernel_check
from partita_kernels.ops import TorchOps
from tests.backends.test_kernel_check import TRITON, loaded
from tests.support.engine import plan_for


def launched_in_graphs(plan):
    """A tensor on the meta device has no values, so a step that reads the device fails."""
    from partita_kernels.launch import survey

    runner = build_runner(plan, torch.device("meta"), Group(), padded=True)
    shapes = runner.buffers.buckets.shapes()
    with survey() as launched:
        for shape in (*shapes[::16], shapes[-1]):
            runner.run_model(shape)
    assert plan.cuda_graphs and all(map(runner.buffers.metadata.captures, shapes))
    return {each[0] for each in launched}


class SomeKernels(TorchOps):
    """Only the operations in `OWN` run Triton kernels, since interpreting all takes long."""

    OWN = ()

    def module(self, operation):
        self._variant = "fused" if operation in self.OWN else "reference"
        return super().module(operation)


def checked_at_start_up(path, folder, ops, *overrides, triton=("attention",)):
    """By their names within `partita_kernels`. `triton` lists the backends to run beside `ops`."""
    limits = ("scheduler.max_batch_tokens=6", "scheduler.max_running=2", "model.max_len=12")
    plan = replace(
        plan_for(path, *limits, *overrides, f"cache_dir={folder}"),
        ops=Backend("triton", f"{ops.__module__}.{ops.__name__}"),
        **{group: TRITON[group] for group in triton},
    )
    kernel_check.check_kernels(*loaded(plan))
    (record,) = folder.glob("checks/*.json")
    errors = json.loads(record.read_text())["errors"]
    return {name.removeprefix("partita_kernels.") for name in errors}
