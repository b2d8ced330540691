"""Building an encoder's executor from a plan."""

import logging
import pkgutil

import torch

from framework.architecture import Encoder
from framework.errors import ConfigError
from framework.files import triton_folder
from framework.layers.bidirectional.encoder import EncoderModel
from framework.layers.context import Context
from framework.parallel.group import Group
from framework.planner.plan import PLAIN, Plan
from framework.protocol import Ready, Submit
from framework.quant.unquantized import Unquantized
from framework.runner.encoder import EncoderRunner
from framework.scheduler.step import Admission, Step
from framework.weights.loader import load, open_source
from partita_kernels.moe.interface import MoeBackend

logger = logging.getLogger(__name__)


def build_encoder(plan: Plan, device: torch.device, rank: int) -> tuple[EncoderRunner, Ready]:
    architecture = plan.checkpoint.architecture()
    assert isinstance(architecture, Encoder)
    source = open_source(plan, architecture, device)
    context = Context(
        device=device,
        dtype=getattr(torch, plan.dtype),
        ops=pkgutil.resolve_name(plan.ops.target)(),
        moe=MoeBackend(),
        group=Group(),
        quantization=plan.quantization,
        formats={PLAIN.key: Unquantized()},
    )
    try:
        runner = EncoderRunner(EncoderModel(architecture, context), rank)
        _settle(device)
        load(runner.model.parts, source, device, quiet=bool(rank))
        _settle(device)
        if device.type == "cuda":
            _warm_up(runner, plan)
    except torch.OutOfMemoryError:
        raise ConfigError(
            "the GPU ran out of memory while starting; stop other programs on it, or lower "
            "scheduler.max_batch_tokens"
        ) from None
    logger.info("Weights take %.2f GB", runner.model.nbytes / 1e9)
    return runner, Ready(pool_tokens=0, max_len=plan.max_len, weight_bytes=runner.model.nbytes)


def _settle(device: torch.device) -> None:
    """The loader's threads write on another stream."""
    if device.type == "cuda":
        torch.cuda.synchronize()


def _warm_up(runner: EncoderRunner, plan: Plan) -> None:
    """Compile the kernels, and take the memory of the largest step before a request needs it."""
    if plan.ops.name == "triton":
        from partita_kernels.cache_folder import use_cache_folder  # it imports Triton

        use_cache_folder(triton_folder(plan.cache_dir))
    pooler = runner.model.architecture.pooler
    assert pooler
    count = plan.scheduler.max_batch_tokens // plan.max_len
    prompt = [0] * plan.max_len
    request = Submit(id=0, prompt=prompt, max_tokens=0, pooling=pooler.modes, pool_head=True)
    admissions = [Admission(row, request, []) for row in range(count)]
    runner.forward(Step(counts=[plan.max_len] * count, admissions=admissions))
    runner.sample({}).wait()
