"""Models with recurrent layers: snapshots, drafts, ranks, published layouts and updates."""

import json

import pytest
import torch
from safetensors.torch import load_file, save_file

from framework.errors import ConfigError
from framework.layers.linear import Linear
from framework.layers.storage import leaves
from framework.protocol import Sampling
from framework.runner.cache.snapshots import Snapshots
from partita import LLM
from partita_kernels.operands import Activations
from tests.parallel.serving import TIGHT, assert_same, everything
from tests.parallel.threads import on_every_rank
from tests.support.checkpoints import BASE, FAMILIES, write_checkpoint
from tests.support.engine import (
    LocalEngine,
    assert_same_as,
    plan_for,
    random_prompts,
    reference_logprobs,
    reference_model,
)
from tests.support.server import Server
from tests.support.tensors import assert_close
from tests.training.support import assert_generates, retrained, update_while_asleep

KINDS = ["qwen3_next", "nemotron_h"]
DEVICES = ["cpu", pytest.param("cuda", marks=pytest.mark.gpu)]
DRAFTS = ("speculative=ngram", "speculative.adaptive=false")


def start(path, *overrides):
    limits = ("scheduler.max_batch_tokens=96", "scheduler.max_running=16", "cache.page_size=16")
    return LocalEngine(plan_for(path, "dtype=float32", *limits, *overrides))


def cached(results):
    return [result.first("cached_tokens") for result in results]


@pytest.mark.parametrize("family", KINDS)
def test_a_state_that_is_not_restored_fails_these_tests(checkpoints, family, monkeypatch):
    engine, (prompt,) = start(checkpoints(family)), random_prompts(60)
    engine.complete([prompt], 1)
    copy = Snapshots._copy
    monkeypatch.setattr(Snapshots, "_copy", lambda s, pairs: copy(s, [(-1, p) for _, p in pairs]))
    results = engine.complete([prompt], 4)
    assert cached(results) == [48]
    with pytest.raises(AssertionError):
        assert_same_as(reference_model(checkpoints(family)), [prompt], results)


@pytest.mark.parametrize("device", DEVICES)
@pytest.mark.parametrize("drafts", [(), DRAFTS], ids=["plain", "drafts"])
@pytest.mark.parametrize("family", [*KINDS, "qwen4_exp"])
def test_a_conversation_goes_on_from_the_end_of_each_reply(checkpoints, family, drafts, device):
    engine = start(checkpoints(family), f"device={device}", *drafts)
    reference, history = reference_model(checkpoints(family)), []
    few = Sampling(temperature=0, logit_bias=dict.fromkeys((7, 8, 9), 100.0))  # drafts often hit
    for turn in random_prompts(21, 5, 30, 16):
        expected = max(0, len(history) - 1) // 16 * 16
        history = history + turn
        (scored,) = engine.complete([history], 1)
        assert cached([scored]) == [expected]
        assert_same_as(reference, [history], [scored])
        (reply,) = engine.run({"prompt": history, "max_tokens": 42, "sampling": few})
        rows = reference_logprobs(reference, history + reply.tokens)[len(history) - 1 : -1]
        assert reply.tokens == (rows[:, 7:10].argmax(-1) + 7).tolist()
        history = history + reply.tokens
    stats = engine.scheduler.stats()
    assert not drafts or 0 < stats.accepted_tokens < stats.drafted_tokens


def test_requests_that_arrive_together_share_what_attention_would(checkpoints):
    """One more request than there computes a shared start: the one that shows where it ends."""
    path = checkpoints("qwen3_5_text")
    system, *tails = random_prompts(160, *[40] * 12, seed=2)
    prompts = [system + tail for tail in tails]
    results = start(path).complete(prompts, 2)
    assert cached(results) == [0, 0, *[160] * 10]
    assert_same_as(reference_model(path), prompts, results)
    assert cached(start(path).complete(prompts[:1] * 4, 2)) == [0, 192, 192, 192]  # as n=4 does


def test_snapshots_come_back_from_the_host_tier(checkpoints):
    path, prompts = checkpoints("nemotron_h"), random_prompts(*[50] * 6, seed=6)
    engine = start(path, "cache=hierarchical", "cache.host_gb=0.01")
    engine.restart_with_room(2, 64)
    for prompt in prompts:
        engine.complete([prompt], 3)
    results = engine.complete(prompts[:1], 4)
    assert cached(results) == [48] and engine.scheduler.stats().host_loaded_tokens > 0
    assert_same_as(reference_model(path), prompts[:1], results)


@pytest.mark.parametrize(
    ("family", "changes", "overrides"),
    [
        ("qwen3_5_moe_text", {}, DRAFTS),
        ("qwen3_next", {}, ["parallel=expert"]),
        ("nemotron_h", {}, []),
        ("nemotron_h", {"moe_latent_size": 64}, []),
        (
            "nemotron_h",
            {"moe_latent_size": 64},
            ["parallel=expert", "parallel.dispatcher=all_to_all"],
        ),
    ],
)
def test_on_two_ranks(tmp_path, family, changes, overrides):
    path, prompts = write_checkpoint(family, tmp_path, **changes), random_prompts(70, 1, 9)
    for results in on_every_rank(lambda e: e.complete(prompts, 6), path, "tp=2", *overrides):
        assert_same_as(reference_model(path), prompts, results)


@pytest.mark.slow
@pytest.mark.parametrize("family", ["qwen3_5_moe_text", "nemotron_h"])
def test_every_way_of_spreading_gives_the_one_rank_answers(checkpoints, family):
    found = []
    for mode in ("tp=1", "pp=2", "tp=2 pp=2", "tp=2 parallel=dp_attention", "dp=2"):
        with Server(f"model.path={checkpoints(family)}", *TIGHT, *mode.split()) as server:
            found.append(everything(server.ready()))
        assert_same(found[-1], found[0])


def test_more_ranks_than_key_heads_are_refused(checkpoints):
    with pytest.raises(ConfigError, match=r"2 heads of .*linear_attn"):
        plan_for(checkpoints("qwen3_5_text"), "tp=4")


def write_wrapper(folder):
    """As Qwen3.5 is published: inside a model that also has a vision tower."""
    from transformers import AutoConfig, AutoModelForImageTextToText

    text = write_checkpoint("qwen3_5_moe_text", folder / "text")
    vision = {"depth": 1, "hidden_size": 32, "intermediate_size": 32, "num_heads": 2}
    vision["out_hidden_size"] = BASE["hidden_size"]
    settings = BASE | FAMILIES["qwen3_5_moe_text"]
    config = AutoConfig.for_model("qwen3_5_moe", text_config=settings, vision_config=vision)
    whole = AutoModelForImageTextToText.from_config(config)
    whole.model.language_model, whole.lm_head = (
        reference_model(text).model,
        reference_model(text).lm_head,
    )
    whole.save_pretrained(folder / "whole")
    (folder / "whole/preprocessor_config.json").write_text('{"patch_size": 16}')
    return folder / "whole", reference_model(text)


def test_a_published_wrapper_in_16_bits_and_in_fp8(tmp_path):
    (path, reference), prompts = write_wrapper(tmp_path), random_prompts(40, 7)
    engine = start(path)
    assert not engine.plan.notes
    assert_same_as(reference, prompts, engine.complete(prompts, 4))

    tensors, kept = load_file(path / "model.safetensors"), ["lm_head", "visual"]
    for name in [name for name in tensors if "language_model" in name and "_proj" in name]:
        if name.endswith(("in_proj_a.weight", "in_proj_b.weight")):
            kept.append(name.removesuffix(".weight"))
            continue
        rows, columns = tensors[name].shape
        padded = torch.nn.functional.pad(tensors[name], (0, 0, 0, -rows % 128))
        blocks = padded.view(-1, 128, columns // 128, 128)
        scales = blocks.abs().amax((1, 3), keepdim=True) / 448
        tensors[name] = (blocks / scales).view(-1, columns)[:rows].to(torch.float8_e4m3fn)
        tensors[f"{name}_scale_inv"] = scales[:, 0, :, 0].contiguous()
    save_file(tensors, path / "model.safetensors")
    stated = {
        "quant_method": "fp8",
        "weight_block_size": [128, 128],
        "modules_to_not_convert": kept,
    }
    config = json.loads((path / "config.json").read_text()) | {"quantization_config": stated}
    (path / "config.json").write_text(json.dumps(config))
    stored = start(path)
    assert stored.plan.quantization.stored == "fp8_block"
    assert_matmuls_near(stored, engine, 0.05)


def assert_matmuls_near(engine, plain, most):
    """Layer by layer: in a small random model, one flipped expert would hide all else."""
    layers = (leaves(each.runner.model) for each in (engine, plain))
    pairs = [pair for pair in zip(*layers, strict=True) if isinstance(pair[0], Linear)]
    assert any(ours.weight.scales is not None for ours, _ in pairs)
    for ours, theirs in pairs:
        x = torch.randn(200, theirs.weight.values.shape[1], generator=torch.Generator())
        assert_close(ours(Activations(x)).T, theirs(Activations(x)).T, most)
    assert all(len(result.tokens) == 3 for result in engine.complete(random_prompts(40, 7), 3))


@pytest.mark.parametrize(
    ("format", "most"), [("w8a8_int8", 0.02), ("fp8", 0.05), ("fp8_block", 0.05), ("nvfp4", 0.15)]
)
@pytest.mark.parametrize("family", ["qwen3_5_moe_text", "nemotron_h"])
def test_conversion_to_each_format(checkpoints, family, format, most):
    path = checkpoints(family)
    assert_matmuls_near(start(path, f"quant={format}"), start(path), most)


@pytest.mark.parametrize(
    ("family", "key"),
    [("qwen3_5_text", "mamba_ssm_dtype"), ("nemotron_h", "mamba_ssm_cache_dtype")],
)
def test_a_state_in_16_bits_takes_less_room(checkpoints, family, key):
    path, prompts = checkpoints(family), random_prompts(40, 7)
    narrow, wide = start(path, f"model.config_overrides.{key}=float16"), start(path)
    assert_same_as(reference_model(path), prompts, narrow.complete(prompts, 4), tolerance=0.02)
    assert narrow.plan.cache.pool_tokens_for(1, 1) < wide.plan.cache.pool_tokens_for(1, 1)


def test_weight_updates_and_sleep(checkpoints, tmp_path):
    old = checkpoints("nemotron_h")
    new = retrained(old, tmp_path / "new")
    with LLM(f"model.path={old}", "device=cpu") as llm:
        assert_generates(llm, old, "default")
        llm.update_weights(reference_model(new).state_dict())
        assert_generates(llm, new, "1")
        update_while_asleep(llm, old)
        assert_generates(llm, old, "2")
