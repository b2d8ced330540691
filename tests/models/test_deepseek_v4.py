"""What DeepSeek V4 needs beyond its row in the tests of every family."""

import json
import re

import pytest
import torch
from safetensors.torch import load_file

from framework.arithmetic import cdiv
from framework.checkpoint import Header
from framework.config.compose import compose
from framework.errors import CheckpointError, ConfigError, PartitaError
from framework.planner.manifest.headers import _Headers
from partita import LLM
from partita_kernels.nvfp4.codes import fp4_values, split_nibbles
from tests.models.test_presets import TOKENS, transformers_model
from tests.parallel.test_shards import rank_model
from tests.quant.conftest import exact_activations  # noqa: F401 (a fixture)
from tests.quant.support import assert_runs_as, edited, expected_logprobs, logprobs, start
from tests.support.checkpoints import FAMILIES, randomize, write_checkpoint
from tests.support.engine import (
    LocalEngine,
    assert_same_as,
    plan_for,
    planned,
    random_prompts,
    reference_model,
)
from tests.support.kernels_of import SomeKernels, checked_at_start_up, launched_in_graphs
from tests.support.server import Server
from tests.training.support import assert_generates, update_while_asleep

PRESETS = ("deepseek_v4_flash", "deepseek_v4_flash_0731", "deepseek_v4_pro")
SMALL = "model.config_overrides={num_hidden_layers:4,n_routed_experts:16}"
IN_FP8 = re.compile(r".*\.(attn\.w(q_a|q_b|kv|o_a|o_b)|indexer\.wq_b|shared_experts\.w\d)\.weight")
AS_PUBLISHED = {
    "quantization_config": {"quant_method": "fp8", "weight_block_size": [128, 128]},
    "expert_dtype": "fp4",
}


@pytest.fixture(scope="module")
def path(checkpoints):
    return checkpoints("deepseek_v4")


def published_name(saved):
    """transformers saves most of the publisher's names, but under its own prefix."""
    name = saved.removeprefix("model.").replace("embed_tokens", "embed")
    return name.replace("hc_head.hc_", "hc_head_").replace("attn.norm.", "attn.kv_norm.")


@pytest.fixture(scope="module")
def as_published(path, tmp_path_factory):
    """In the publisher's names and formats; and the same values, unquantised."""
    folder, stored = tmp_path_factory.mktemp("published"), {}
    generator = torch.Generator().manual_seed(0)
    with edited(path, folder / "plain") as tensors:
        for saved, weight in tensors.items():
            stored[name := published_name(saved)] = weight
            if ".experts." in name:
                rows, columns = weight.shape
                pairs = torch.randint(256, (rows, columns // 2), generator=generator).byte()
                stored[name], values = pairs.view(torch.int8), fp4_values(split_nibbles(pairs))
                block = (1, 32)
            elif IN_FP8.fullmatch(name):
                stored[name] = (weight / weight.std()).to(torch.float8_e4m3fn)
                values, block = stored[name].float(), (128, 128)
            else:
                continue
            grid = [cdiv(size, each) for size, each in zip(weight.shape, block, strict=True)]
            powers = (weight.std() / values.std()).log2() - torch.rand(grid, generator=generator)
            scales = powers.round().exp2()
            stored[name.removesuffix("weight") + "scale"] = scales.to(torch.float8_e8m0fnu)
            spread = scales.repeat_interleave(block[0], 0).repeat_interleave(block[1], 1)
            tensors[saved] = values * spread[: len(values)]
    with edited(path, folder / "stored", **AS_PUBLISHED) as tensors:
        tensors.clear()
        tensors |= stored | {"mtp.0.enorm.weight": torch.ones(3)}
    return folder / "stored", folder / "plain"


def test_the_choice_decides_the_answers_of_the_small_model(path):
    """Or its agreement with transformers would say nothing about it."""
    expected = expected_logprobs(reference_model(path))
    gaps = (logprobs(start(path, "model.config_overrides.index_topk=64")) - expected).abs()
    assert gaps[:23].max() < 1e-3 and gaps[23:].median() > 0.02


def test_the_clamps_decide_them_too(path):
    unclamped = type(model := reference_model(path)).from_pretrained(path, swiglu_limit=1e9)
    assert (expected_logprobs(unclamped) - expected_logprobs(model)).abs().median() > 0.02


@pytest.mark.parametrize("page", [4, 64, 256])
def test_the_publishers_config_at_its_own_ratios(tmp_path, page):
    """A group of 128 spans several pages, or shares one. Hits end inside such groups."""
    values = dict(compose(["model=deepseek_v4_flash"]).model.preset.config) | TOKENS
    small = ("head_dim", "q_lora_rank", "o_lora_rank", "hidden_size", "moe_intermediate_size")
    values |= dict.fromkeys(small, 64) | {"num_hidden_layers": 4, "num_attention_heads": 8}
    values |= {"qk_rope_head_dim": 16, "index_topk": 9, "index_head_dim": 32, "n_routed_experts": 8}
    del values["quantization_config"], values["expert_dtype"]
    randomize(transformers_model(values), "flash").save_pretrained(theirs := tmp_path / "theirs")
    with edited(theirs, ours := tmp_path / "ours"):
        (ours / "config.json").write_text(json.dumps(values))
    engine = start(ours, f"cache.page_size={page}", "scheduler.max_batch_tokens=101")
    prefix, *tails = random_prompts(330, 50, 9)
    for tail in tails:
        results = engine.complete([prefix + tail], 6)
        assert_same_as(reference_model(theirs), [prefix + tail], results)
    assert results[0].first("cached_tokens") == 330 // page * page


@pytest.mark.usefixtures("exact_activations")
def test_fp8_with_fp4_experts_under_the_publishers_names(as_published):
    stored, plain = as_published
    names = load_file(stored / "model.safetensors").keys()
    assert {"embed.weight", "head.weight", "hc_head_fn", "layers.0.attn.wo_a.scale"} < names
    assert {"layers.1.ffn.gate.bias", "layers.1.attn.indexer.compressor.ape"} < names
    engine = start(stored)
    assert {format.name for format in engine.plan.quantization.formats} == {"fp8_block", "mxfp4"}
    assert_runs_as(engine, plain)


def published_headers(config):
    """The layout of the published checkpoints, written out from their config.json."""
    hidden, dim, rank = config["hidden_size"], config["head_dim"], config["q_lora_rank"]
    heads, groups, width = (
        config[key] for key in ("num_attention_heads", "o_groups", "moe_intermediate_size")
    )
    experts, vocabulary = config["n_routed_experts"], config["vocab_size"]
    found = {}

    def add(dtype, name, *shape):
        found[name] = Header(dtype, shape)

    def fp8(name, rows, columns):
        add("F8_E4M3", f"{name}.weight", rows, columns)
        add("F8_E8M0", f"{name}.scale", rows // 128, columns // 128)

    def gates(name, logits, scales):
        add("F32", f"{name}_fn", logits, 4 * hidden)
        add("F32", f"{name}_base", logits)
        add("F32", f"{name}_scale", scales)

    def compressor(name, ratio, size):
        add("F32", f"{name}.ape", ratio, outputs := size * (2 if ratio == 4 else 1))
        add("BF16", f"{name}.norm.weight", size)
        for part in ("wkv", "wgate"):
            add("BF16", f"{name}.{part}.weight", outputs, hidden)

    for name in ("embed", "head"):
        add("BF16", f"{name}.weight", vocabulary, hidden)
    add("BF16", "norm.weight", hidden)
    gates("hc_head", 4, 1)
    for layer, ratio in enumerate(config["compress_ratios"][: config["num_hidden_layers"]]):
        attn, ffn = f"layers.{layer}.attn", f"layers.{layer}.ffn"
        for part in ("attn", "ffn"):
            add("BF16", f"layers.{layer}.{part}_norm.weight", hidden)
            gates(f"layers.{layer}.hc_{part}", 24, 3)
        fp8(f"{attn}.wq_a", rank, hidden)
        fp8(f"{attn}.wq_b", heads * dim, rank)
        fp8(f"{attn}.wkv", dim, hidden)
        fp8(f"{attn}.wo_a", groups * 1024, heads * dim // groups)
        fp8(f"{attn}.wo_b", hidden, groups * 1024)
        add("BF16", f"{attn}.q_norm.weight", rank)
        add("BF16", f"{attn}.kv_norm.weight", dim)
        add("F32", f"{attn}.attn_sink", heads)
        if ratio:
            compressor(f"{attn}.compressor", ratio, dim)
        if ratio == 4:
            compressor(f"{attn}.indexer.compressor", ratio, 128)
            fp8(f"{attn}.indexer.wq_b", 64 * 128, rank)
            add("BF16", f"{attn}.indexer.weights_proj.weight", 64, hidden)
        add("BF16", f"{ffn}.gate.weight", experts, hidden)
        if layer < 3:
            add("I64", f"{ffn}.gate.tid2eid", vocabulary, 6)
        else:
            add("F32", f"{ffn}.gate.bias", experts)
        for part, rows, columns in (
            ("w1", width, hidden),
            ("w3", width, hidden),
            ("w2", hidden, width),
        ):
            fp8(f"{ffn}.shared_experts.{part}", rows, columns)
            for expert in range(experts):
                add("I8", f"{ffn}.experts.{expert}.{part}.weight", rows, columns // 2)
                add("F8_E8M0", f"{ffn}.experts.{expert}.{part}.scale", rows, columns // 32)
    return [(name, header, "a shard") for name, header in found.items()]


@pytest.mark.parametrize(
    "preset", [PRESETS[0], *(pytest.param(name, marks=pytest.mark.slow) for name in PRESETS[1:])]
)
def test_a_published_model_has_the_planned_bytes_and_the_publishers_tensors(preset):
    assessment = planned(f"model={preset} hardware=h200 tp=8")
    plan = assessment.plan
    assert rank_model(plan, 7, "meta").nbytes == assessment.memory.weight_bytes
    headers = published_headers(plan.checkpoint.config)
    manifest = _Headers(assessment.source.architecture, headers, plan.quantization.storage)
    assert manifest.has("lm_head.weight")


@pytest.mark.parametrize("family", ["deepseek_v4", "glm5_next", "hy_v4", "qwen4_exp"])
def test_entries_come_back_from_the_host(checkpoints, family):
    path = checkpoints(family)
    tiered = ("cache=hierarchical", "cache.host_gb=0.05", "cache.pool_tokens=288")
    engine = start(path, *tiered, "model.max_len=160", "scheduler.max_batch_tokens=64")
    stems = random_prompts(*[112] * 6)
    for tail in random_prompts(1, 21, seed=1):
        prompts = [stem + tail for stem in stems]
        results = engine.complete(prompts, 3)
    assert_same_as(reference_model(path), prompts, results)
    assert all(result.first("cached_tokens") == 112 for result in results)
    assert engine.scheduler.stats().host_loaded_tokens >= 3 * 112


@pytest.mark.slow
@pytest.mark.parametrize("family", ["deepseek_v4", "glm5_next", "hy_v4", "qwen4_exp"])
def test_weight_updates_and_sleep(checkpoints, family, tmp_path):
    with edited(old := checkpoints(family), new := tmp_path / "new") as tensors:
        for name, tensor in tensors.items():
            tensors[name] = tensor if "ngram_heads" in name else tensor.flip(0)
    with LLM(f"model.path={old}", "device=cpu") as llm:
        llm.update_weights(reference_model(new).state_dict() if family == "deepseek_v4" else new)
        assert_generates(llm, new, "1")
        update_while_asleep(llm, old)
        assert_generates(llm, old, "2")


def test_a_table_that_names_no_expert_is_refused(path, tmp_path):
    with edited(path, tmp_path) as tensors:
        next(tensor for name, tensor in tensors.items() if name.endswith("tid2eid"))[7, 1] = 6
    with pytest.raises(CheckpointError, match="tid2eid names an expert that is not among the 6"):
        start(tmp_path)


def test_random_weights_reach_every_expert(path):
    engine = start(path, "model.weights=random")
    assert logprobs(engine).isfinite().all()
    chosen = engine.runner.model.moe_layers[0].chosen(engine.runner.buffers.expert_ids, 60)
    assert set(chosen[:, :2].flatten().tolist()) == set(range(6))


@pytest.mark.slow
def test_embeddings_without_token_ids_are_refused(path):
    with Server(f"model.path={path}", "device=cpu", "model.max_len=64") as server:
        reply = server.ready().post("/generate", {"input_embeds": [[0.5] * 128]})
    assert reply.status == 400 and b"layers read token ids" in reply.body


def test_the_layers_that_route_by_token_id_stay_in_the_first_stage():
    model = planned("model=deepseek_v4_flash hardware=h200 pp=41").source.architecture
    assert [model.stage(index, 41).reads_token_ids for index in range(41)] == [True] + [False] * 40


@pytest.mark.parametrize(
    ("override", "cause"),
    [
        (f"attention=flashinfer {SMALL}", "flashinfer does not implement compressed attention"),
        (f"moe=triton_kernels {SMALL}", "does not implement the clamped SiLU"),
        ("cache.dtype=fp8", "cache.dtype=fp8 is not implemented for this model's Compressed"),
        ("deterministic=true", "deterministic=true is not implemented"),
        ("lora=triton", "lora=triton is not implemented"),
        ("speculative=mtp", "4 residual streams; use speculative=ngram"),
        ("speculative=eagle3 speculative.path=draft", "4 residual streams"),
        ("cache.page_size=2", "less than an entry"),
        ("pp=42", "reads token ids count as one; pp can be 1 to 41"),
        ("tp=16", "does not divide the 8 heads of .*wo_b"),
        ("model.config_overrides.swiglu_limit=7", "swiglu_limit=7; it must be 10.0"),
        ("model.config_overrides.scoring_func=sigmoid", "scoring_func='sigmoid'"),
        ("model.config_overrides.compress_ratios=[0,4]", "compress_ratios=.* for 43 layers"),
        ("model.config_overrides.o_groups=5", "a divisor of the 64 attention heads"),
        ("model.config_overrides.index_head_dim=32", "at least qk_rope_head_dim"),
    ],
)
def test_refusals(override, cause):
    with pytest.raises(ConfigError, match=cause):
        planned(f"model=deepseek_v4_flash hardware=h200 model.weights=random {override}")


def test_no_step_reads_the_device_or_is_left_out_of_graphs():
    plan = planned(f"model=deepseek_v4_flash {SMALL} hardware=h100 model.weights=random").plan
    names = launched_in_graphs(plan)
    assert {"_attend_compressed", "_shortlist"} < names
    assert names & {"_packed_pipeline", "_packed_experts"}  # the first on a real Hopper GPU


OWN_KERNELS = {
    "compressed_attention": "fused.rotate_heads fused.norm_rope_and_store fused.copy_and_store "
    "fused.compress attention.attend",
    "streams": "fused.read fused.write",
    "softplus_routing": "fused.route",
}


class OwnOps(SomeKernels):
    OWN = tuple(OWN_KERNELS)


def checked(folder):
    one = {key: FAMILIES["deepseek_v4"][key][1:2] for key in ("layer_types", "mlp_layer_types")}
    path = write_checkpoint("deepseek_v4", folder / "model", num_hidden_layers=1, **one)
    experts = "quant.modules.mxfp4=[experts]"
    return checked_at_start_up(path, folder, OwnOps, experts, triton=("attention", "moe"))


@pytest.mark.filterwarnings("ignore::RuntimeWarning")
def test_the_start_up_check_covers_every_kernel(interpreter, tmp_path):
    ours = {f"{op}.{name}" for op, own in OWN_KERNELS.items() for name in own.split()}
    assert ours <= checked(tmp_path)


@pytest.mark.slow
@pytest.mark.filterwarnings("ignore::RuntimeWarning")
def test_the_check_catches_a_compressor_that_writes_nothing(interpreter, tmp_path, monkeypatch):
    from partita_kernels.compressed_attention import fused

    monkeypatch.setattr(fused, "compress", lambda *arguments: None)
    with pytest.raises(PartitaError, match=r"disagree.*compress by"):
        checked(tmp_path)


@pytest.mark.gpu
@pytest.mark.parametrize("formats", ["quant=none dtype=float32", "quant=auto dtype=bfloat16"])
def test_the_published_formats_run_under_graphs(as_published, formats):
    stored, plain = as_published
    limits = ("scheduler.max_batch_tokens=32", "scheduler.max_running=2", "model.max_len=128")
    engine = LocalEngine(plan_for(stored, "device=cuda", *limits, *formats.split()))
    gaps = (logprobs(engine) - expected_logprobs(reference_model(plain))).abs()
    assert len(engine.runner.graphs) > 0
    if "float32" in formats:
        assert gaps.max() < 1e-3
    else:  # against the same formats in PyTorch
        usual = logprobs(start(stored, "dtype=bfloat16")) - expected_logprobs(
            reference_model(plain)
        )
        assert gaps.median() < 1.5 * usual.abs().median()
