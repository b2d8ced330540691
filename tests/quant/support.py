"""Editing checkpoints, and looking into a loaded model."""

import inspect
import json
import shutil
from contextlib import contextmanager

import torch
from msgspec.structs import replace
from safetensors.torch import load_file, save_file

from framework.layers.context import RopeTable
from framework.protocol import LogprobsRequest
from partita_kernels.operands import Matrix
from tests.support.engine import (
    LocalEngine,
    plan_for,
    random_prompts,
    reference_logprobs,
    reference_model,
)

PROMPTS = random_prompts(*[60] * 5, seed=7)
PROMPT = PROMPTS[0]


@contextmanager
def edited(source, target, **config_changes):
    """Copy a checkpoint, with whatever the block does to its dict of tensors."""
    shutil.copytree(source, target, dirs_exist_ok=True)
    config = json.loads((source / "config.json").read_text())
    (target / "config.json").write_text(json.dumps(config | config_changes))
    tensors = load_file(source / "model.safetensors")
    yield tensors
    save_file(tensors, target / "model.safetensors", {"format": "pt"})


def logprobs(engine, prompt=PROMPT):
    """Of each of the prompt's tokens but the first."""
    asked = LogprobsRequest(prompt_from=1)
    [result] = engine.run({"prompt": prompt, "max_tokens": 1, "logprobs": asked})
    entries = [entry for output in result.outputs for entry in output.prompt_logprobs or ()]
    assert len(entries) == len(prompt) - 1
    return torch.tensor([entry.logprob for entry in entries])


def pooled(score, *arguments):
    """`score` of several prompts, for a statistic over code that rounds values as it runs.

    A last-bit difference, as between two CPUs, can move a code by a whole step, and with it all
    later tokens of that prompt.
    """
    return torch.cat([score(*arguments, prompt=prompt) for prompt in PROMPTS])


def loaded_tensors(holder, seen=None):
    """Every tensor that a model's layers hold, found without asking them for their size."""
    seen = {} if seen is None else seen
    if id(holder) in seen:
        return
    seen[id(holder)] = holder
    if hasattr(holder, "__tensor_flatten__"):
        inner = [getattr(holder, name) for name in holder.__tensor_flatten__()[0]]
    elif isinstance(holder, torch.Tensor):
        yield from () if holder.is_meta else (holder,)
        return
    elif isinstance(holder, Matrix | list | tuple):
        inner = holder
    elif type(holder).__module__.startswith("framework.layers") and type(holder) is not RopeTable:
        inner = getattr(holder, "__dict__", {}).values()
    else:
        return
    for each in inner:
        yield from loaded_tensors(each, seen)


def expected_logprobs(model, prompt=PROMPT):
    return reference_logprobs(model, prompt)[range(len(prompt) - 1), prompt[1:]]


@torch.no_grad()
def logprobs_with_cache(model, make_cache, prompt):
    renamed = "cache" in inspect.signature(model.forward).parameters  # after transformers 5.17
    cache = {"cache" if renamed else "past_key_values": make_cache(config=model.config)}
    logits = model(torch.tensor([prompt]), **cache).logits[0]
    return logits.log_softmax(-1)[range(len(prompt) - 1), prompt[1:]]


def assert_runs_as(engine, folder):
    """Logprobs are those of transformers on the unquantised checkpoint in `folder`."""
    expected = expected_logprobs(reference_model(folder))
    torch.testing.assert_close(logprobs(engine), expected, atol=1e-3, rtol=0)


def start(path, *overrides):
    return LocalEngine(plan_for(path, *overrides))


def assert_fp8_cache_rounds(path, rounding_cache, plane):
    """As transformers does with `rounding_cache`, whole and in chunks. `plane` must be FP8."""
    model, engine = reference_model(path), start(path, "cache.dtype=fp8")
    expected = pooled(logprobs_with_cache, model, rounding_cache)
    assert (expected - pooled(expected_logprobs, model)).abs().median() > 3e-3
    assert engine.runner.pool.planes[plane][0].dtype == torch.float8_e4m3fn
    for tokens in (512, 7):
        engine.restart(replace(engine.plan.scheduler, max_batch_tokens=tokens, max_running=1))
        gaps = (pooled(logprobs, engine) - expected).abs()
        assert gaps.median() < 1e-4
        # Wrong index keys change the choice of a few tokens only, but in every prompt.
        assert gaps.view(len(PROMPTS), -1).amax(1).median() < 1e-2


def assert_indexer_takes_its_own_format(path, plane, modules):
    """Its cached keys are those of a model in FP8, though the attention is in int8."""

    def first_keys(*overrides):
        engine = start(path, *overrides)
        engine.runner.pool.slab.zero_()
        logprobs(engine)
        pages = engine.runner.buffers.tables.pages[engine.runner.pool.table_keys[plane]]
        return engine.runner.pool.planes[plane][0][pages.flatten().unique()]

    mixed = first_keys("quant=w8a8_int8", f"quant.modules.fp8=[{modules}]")
    assert torch.equal(mixed, first_keys("quant=fp8"))
    assert not torch.equal(mixed, first_keys("quant=w8a8_int8"))
