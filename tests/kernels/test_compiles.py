"""The interpreter accepts code that the compiler does not, so compile for GPUs without them."""

import itertools
import json
import os
import re
import subprocess
import sys
import time
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path
from unittest.mock import patch

import pytest
import torch

from partita_kernels.gpu import STAND_INS

without_a_gpu = pytest.mark.skipif(
    torch.cuda.is_available(), reason="the GPU suite runs the real thing"
)


def in_compiling_process(program, *arguments, **variables):
    """Triton decides between its interpreter and its compiler as kernels are defined."""
    path = os.pathsep.join((os.getcwd(), os.path.abspath("kernels")))
    environment = os.environ | {"TRITON_INTERPRET": "0", "PYTHONPATH": path} | variables
    command = [sys.executable, __file__, program.__name__, *map(str, arguments)]
    run = subprocess.run(command, env=environment, capture_output=True, text=True)
    assert run.returncode == 0, run.stderr[-3000:]
    return json.loads(run.stdout)


def exposed_barriers(kernels):
    """The kernels in which the compiler may give a barrier's shared memory to something else.

    When another process gets its turn on the GPU, the barrier is written back over those bytes.
    """
    scratch = re.compile(r'ttg\.(convert_layout|local_alloc)|"tt\.(reduce|scan)"|tt\.atomic')
    exposed = []
    for kernel in kernels:
        code = kernel.asm["ttgir"]
        if "ttg.warp_specialize(" in code:  # what it captures is kept until every warp has ended
            kept = re.search(r"ttg\.warp_specialize\((.*?)\)", code)[1].split(", ")
            made = re.findall(r"(%\w+) = ttg\.local_alloc : \(\) -> !ttg\.memdesc<\d+x1xi64", code)
            assert made
            exposed += [kernel.name for barrier in made if barrier not in kept]
        elif "init_barrier" in code and "inval_barrier" not in code:
            exposed += [kernel.name] * bool(scratch.search(code.rpartition("wait_barrier")[2]))
    return exposed


GPUS = {80: "a100_80gb", 89: "l40s", 90: "h100", 100: "b200", 120: "rtx_5090"}
MODELS = {
    "dense": "model=qwen3_8b model.config_overrides.num_hidden_layers=1",
    "mla": "model=deepseek model.config_overrides={num_hidden_layers:2,first_k_dense_replace:1,"
    "n_routed_experts:32,num_attention_heads:16,moe_intermediate_size:256}",
    "dsa": "model=deepseek_v3_2 model.config_overrides={num_hidden_layers:1,"
    "num_attention_heads:16}",
    "shared_dsa": "model=glm5_3 model.config_overrides={num_hidden_layers:2,"
    "index_topk_pattern:FS,num_attention_heads:8}",
    "compressed": "model=deepseek_v4_flash model.config_overrides={num_hidden_layers:3,"
    "compress_ratios:[0,4,128],num_hash_layers:1,n_routed_experts:16}",
    "kda": "model=glm5_3_flash model.config_overrides={num_hidden_layers:4,n_routed_experts:16}",
    "gated_dsa": "model=hy4_preview model.config_overrides={num_hidden_layers:2,"
    "n_routed_experts:16,num_attention_heads:8}",
    "qsa": "model=qwen3_8_flash_next model.config_overrides={num_hidden_layers:2,"
    "full_attention_interval:2,ple_layer_ids:[1],num_experts:16,ngram_vocab_size_base:1000}",
    "moe": "model=qwen3_30b_a3b model.config_overrides.num_hidden_layers=1",
    "delta": "model=qwen3_5_35b_a3b model.config_overrides={num_hidden_layers:2,"
    "full_attention_interval:2}",
    "mamba": "model=nemotron3_nano model.config_overrides.hybrid_override_pattern='ME*'",
    "gemma4": "model=gemma4_26b_a4b model.config_overrides.num_hidden_layers=2",
    "sinks": "model=gpt_oss_20b model.config_overrides.num_hidden_layers=2",
    "narrow": "model=mimo_v2_flash model.config_overrides={num_hidden_layers:2,"
    "n_routed_experts:16}",
    "wide_norm": "model=minimax_m2_7 model.config_overrides={num_hidden_layers:1,"
    "num_local_experts:16}",
    "blocks": "model=minimax_m3 model.config_overrides={num_hidden_layers:4,num_local_experts:16}",
    "chunks": "model=llama4_scout model.config_overrides.num_hidden_layers=1 model.max_len=16384",
}
FORMATS = ("none", "w8a8_int8", "fp8", "fp8_block", "nvfp4")
# F33's two kernels need a mixed step of more than 64 tokens.
FEW_SHAPES = "scheduler.max_batch_tokens=128 scheduler.max_running=1"


def start_up(sm, *overrides):
    """Compile what a start would. Returns the kernels' names, and what would stop the start."""
    from framework.config.compose import compose
    from framework.factory.model import build_runner
    from framework.parallel.group import Group
    from framework.planner.planning import check
    from framework.runner.startup.tuned_tables import tuned_tables
    from framework.runner.startup.warm_up import precompile
    from partita_kernels.compiling import compile_for
    from partita_kernels.gpu import assume
    from partita_kernels.launch import precompiling, why_too_large

    compile_for(gpu := STAND_INS[int(sm)])
    config = compose([f"hardware={GPUS[gpu.sm]}", "model.weights=random", *overrides])
    runner = build_runner(check(config).plan, torch.device("meta"), Group(), padded=True)
    name = "NVIDIA H100 80GB HBM3" if gpu.sm == 90 else config.hardware.gpu.name
    with tuned_tables(os.devnull, name, quiet=True), precompiling() as kernels:
        precompile(runner)
    assert not exposed_barriers(kernels)
    refusal = why_too_large(kernels)
    assume(gpu._replace(shared_bytes=1024))
    return sorted({kernel.name for kernel in kernels}), refusal, why_too_large(kernels)


def wide(*values):
    return pytest.param(*values, marks=pytest.mark.slow)


@without_a_gpu
@pytest.mark.parametrize(
    ("sm", "model", "overrides"),
    [
        (100, "mla", f"quant=none {FEW_SHAPES}"),
        (89, "mla", f"quant=w8a8_int8 {FEW_SHAPES}"),
        (90, "dense", f"quant=fp8_block {FEW_SHAPES}"),
        *(
            wide(sm, model, f"quant={format}")
            for sm, model, format in itertools.product(GPUS, ("dense", "mla"), FORMATS)
        ),
        wide(90, "moe", "quant=fp8_block"),
        *(
            wide(90, "dense", f"quant.modules.{format}=[lm_head] {FEW_SHAPES}")
            for format in ("nvfp4", "w8a8_int8", "fp8_block")
        ),
        *(wide(sm, "shared_dsa", f"quant=none {FEW_SHAPES}") for sm in GPUS),
        *(wide(sm, "gated_dsa", f"quant=mxfp8 {FEW_SHAPES}") for sm in GPUS),
        wide(90, "gated_dsa", f"quant=fp8_block cache.dtype=fp8 {FEW_SHAPES}"),
        wide(90, "dsa", f"quant=fp8_block cache.dtype=fp8 deterministic=true {FEW_SHAPES}"),
        *(wide(sm, "moe", "quant=w4a16") for sm in GPUS),
        wide(89, "dense", "quant=w4a16 quant.scheme=g32_asymmetric dtype=float16"),
        wide(90, "dense", f"quant=w4a16 quant.scheme=g128_act_order {FEW_SHAPES}"),
        *(wide(89, "moe", f"quant={format} {FEW_SHAPES}") for format in ("w8a16", "mxfp8")),
        *(wide(sm, model, "quant=none") for sm in GPUS for model in ("delta", "mamba")),
        wide(
            90, "blocks", "quant=fp8_block scheduler.max_batch_tokens=512 scheduler.max_running=1"
        ),
        wide(89, "blocks", f"quant=none lora=triton cache.dtype=fp8 {FEW_SHAPES}"),
        wide(120, "blocks", f"quant=nvfp4 {FEW_SHAPES}"),
        wide(100, "blocks", f"quant=fp8 deterministic=true {FEW_SHAPES}"),
        wide(80, "blocks", f"quant=mxfp8 {FEW_SHAPES}"),
        *(wide(90, "delta", each) for each in ("quant=fp8_block", "dtype=float32 speculative=mtp")),
        *(wide(89, "mamba", f"quant={format}") for format in FORMATS[1:]),
        wide(90, "gemma4", "quant=fp8 scheduler.max_batch_tokens=320 scheduler.max_running=1"),
        wide(89, "gemma4", f"quant=none model.images=false {FEW_SHAPES}"),
        wide(90, "sinks", f"quant=mxfp4 speculative=ngram {FEW_SHAPES}"),
        *(wide(90, model, FEW_SHAPES) for model in ("narrow", "wide_norm", "chunks")),
        *(wide(sm, "dense", "lora=triton speculative=ngram") for sm in (89, 90)),
    ],
)
def test_f33_every_kernel_of_a_start_fits_its_gpu(sm, model, overrides):
    arguments = f"{MODELS[model]} {overrides}".split()
    names, refusal, on_a_tiny_gpu = in_compiling_process(start_up, sm, *arguments)
    assert {"tiled_flash", "pipelined_latent"} & set(names)
    assert {"_add_norm", "_draw"} <= set(names)
    assert {"_adjust", "_mask", "_score"} <= set(names)
    assert refusal is None and "bytes of shared memory, and there are 1024" in on_a_tiny_gpu


@pytest.mark.slow
@without_a_gpu
def test_the_kernels_of_a_tower_compile():
    tower = "vision_config:{depth:1,hidden_size:1152},image_token_id:5"
    model = f"model.config_overrides={{num_hidden_layers:1,full_attention_interval:1,{tower}}}"
    arguments = f"model=qwen3_5_9b {model} {FEW_SHAPES}".split()
    names, refusal, _ = in_compiling_process(start_up, 90, *arguments)
    assert {"_add_layer_norm", "_locate"} <= set(names) and refusal is None


@pytest.mark.slow
@without_a_gpu
@pytest.mark.parametrize(
    ("sm", "overrides"),
    [*((sm, "") for sm in GPUS), (89, "quant=none dtype=float32"), (90, "quant=fp8")],
)
def test_deepseek_v4_fits_its_gpu(sm, overrides):
    arguments = f"{MODELS['compressed']} {FEW_SHAPES} {overrides}".split()
    names, refusal, _ = in_compiling_process(start_up, sm, *arguments)
    assert refusal is None
    assert {"_attend_compressed", "_compress", "_rotate_heads", "_store_rows"} <= set(names)
    assert {"_stream_logits", "_read_streams", "_write_streams", "_shortlist"} <= set(names)
    assert "_route_by_softplus" in names


@pytest.mark.slow
@without_a_gpu
@pytest.mark.parametrize(
    ("sm", "overrides"), [*((sm, "") for sm in GPUS), (90, "dtype=float32 speculative=ngram")]
)
def test_glm5_next_fits_its_gpu(sm, overrides):
    arguments = f"{MODELS['kda']} {FEW_SHAPES} {overrides}".split()
    names, refusal, _ = in_compiling_process(start_up, sm, *arguments)
    assert refusal is None
    assert {"_scan_channels", "_sigmoid_gated_norm", "_attend_compressed"} <= set(names)
    assert {"_compress", "_shortlist"} <= set(names)


@pytest.mark.slow
@without_a_gpu
@pytest.mark.parametrize(
    ("sm", "overrides"), [*((sm, "quant=w8a8_int8") for sm in GPUS), (90, "dtype=float32")]
)
def test_qwen4_exp_fits_its_gpu(sm, overrides):
    arguments = f"{MODELS['qsa']} {FEW_SHAPES} {overrides}".split()
    names, refusal, _ = in_compiling_process(start_up, sm, *arguments)
    assert refusal is None
    assert {"_look_up_ngrams", "_gate_ngrams", "_average", "_attend_blocks"} <= set(names)
    assert {"_norm_streams", "_activate_low_rank", "_mix_streams", "_write_streams"} <= set(names)


def checked_kernels(*overrides):
    """The kernels of every step that serves, and those of the check's steps."""
    from framework.config.compose import compose
    from framework.factory.model import build_runner
    from framework.parallel.group import Group
    from framework.planner.planning import check
    from framework.runner.startup.check_steps import CheckSteps
    from framework.runner.startup.kernel_check import _covering
    from partita_kernels.launch import survey

    plan = check(compose(["hardware=h100", "model.weights=random", *overrides])).plan
    runner = build_runner(plan, torch.device("meta"), Group(), padded=True)
    steps = CheckSteps(plan, 1000)(sorted(_covering(runner, plan)), 0)
    with survey() as checked:
        for step in (step for step, compared in steps if compared):
            runner.run_model(runner._flatten(step).shape)
    with survey() as served:
        for shape in runner.buffers.buckets.shapes():
            runner.run_model(shape)
    return sorted({family[0] for family in checked}), len(served - checked)


@without_a_gpu
def test_the_start_up_check_reaches_every_family_of_kernels():
    model = "model=qwen3_30b_a3b quant=fp8_block model.config_overrides.num_hidden_layers=2"
    names, missed = in_compiling_process(checked_kernels, *model.split())
    assert missed == 0 and {"pipelined_flash", "_blocks", "_stream"} <= set(names)


def compile_gluon_gemms():
    from framework.quant.scaled import Fp8Block
    from partita_kernels.compiling import compile_for
    from partita_kernels.gemm.choice import Stream, sharing_teams
    from partita_kernels.gemm.hopper.pipeline import dense_codes, dense_matmul, expert_matmuls
    from partita_kernels.gemm.hopper.streaming import stream_matmul
    from partita_kernels.launch import precompiling
    from partita_kernels.operands import Activations

    compile_for(STAND_INS[90])
    with torch.device("meta") as meta, precompiling() as kernels:
        x = Activations.empty(torch.empty(9, 256), torch.float16, "fp8_group", keep_plain=False)
        up, down = (
            Fp8Block().allocate((300,), parts, inputs, torch.float16, meta)
            for parts, inputs in (([range(128)] * 2, 256), ([range(256)], 128))
        )
        routes = torch.empty(9, 3, dtype=torch.int32), torch.empty(9, 3)
        expert_matmuls(x, *routes, up, down, "gelu", has_gaps=False)
        dense_matmul(x, up.expert(0), "silu")
        x = Activations.empty(torch.empty(64, 2048), torch.float16, "fp8_group", keep_plain=False)
        tall = Fp8Block().allocate((), [range(17408)] * 2, 2048, torch.float16, meta)
        stream_matmul(x, tall, Stream(3, 1), "silu")
        stream_matmul(x, tall, Stream(1, 1), None)
        deep = Fp8Block().allocate((), [range(17408)] * 2, 5120, torch.float16, meta)
        x = Activations.empty(torch.empty(256, 5120), torch.float16, "fp8_group", keep_plain=False)
        assert sharing_teams(256, deep)
        dense_codes(x, deep, "silu")
    shared = [kernel.metadata.shared for kernel in kernels if kernel.name != "_group"]
    return shared, exposed_barriers(kernels)


@without_a_gpu
def test_the_gluon_gemms_fit_at_their_largest_and_keep_their_barriers_apart():
    shared, exposed = in_compiling_process(compile_gluon_gemms)
    assert len(shared) == 6 and max(shared) <= 227 * 1024
    assert exposed == []


def compile_pipelines_of_other_formats():
    from framework.quant.scaled import Fp8, Int8
    from framework.quant.weight_only import Integers, Microscaled, Nvfp4
    from partita_kernels.compiling import compile_for
    from partita_kernels.gemm.hopper.pipeline import dense_matmul
    from partita_kernels.launch import precompiling, why_too_large
    from partita_kernels.operands import Activations
    from partita_kernels.weight_only import fused

    compile_for(STAND_INS[90])
    with torch.device("meta") as meta, precompiling() as kernels:
        for format, encoding in ((Int8(), "int8"), (Fp8(), "fp8")):
            x = Activations.empty(torch.empty(300, 1024), torch.bfloat16, encoding, False)
            dense_matmul(x, format.allocate((), [range(2112)], 1024, torch.bfloat16, meta), None)
        for format, tokens in ((Integers(4, 32, True), 9), (Nvfp4(), 50), (Microscaled(4), 300)):
            weight = format.allocate((), [range(2112)], 1024, torch.bfloat16, meta)
            fused.linear(Activations(torch.empty(tokens, 1024, dtype=torch.bfloat16)), weight)
    return [kernel.name for kernel in kernels], why_too_large(kernels), exposed_barriers(kernels)


@without_a_gpu
def test_the_pipelines_by_channel_and_for_four_bits_fit_and_keep_their_barriers_apart():
    names, refusal, exposed = in_compiling_process(compile_pipelines_of_other_formats)
    assert names == ["_blocks"] * 2 + ["_packed_pipeline"] * 3
    assert refusal is None and exposed == []


def empty_work(backend, shape):
    sizes = backend.words(shape), shape.tokens, (4, 9)
    return backend.bind(shape, *(torch.empty(size, dtype=torch.int32) for size in sizes))


def compile_pipelined_attention():
    from partita_kernels.attention import paged
    from partita_kernels.attention.interface import AttentionShape, SoftmaxParams, StepShape
    from partita_kernels.compiling import compile_for
    from partita_kernels.launch import precompiling

    compile_for(STAND_INS[90])
    shape, dtype = StepShape(2048, mixed=True), torch.bfloat16
    with torch.device("meta"), precompiling() as kernels:
        for dim, window, sinks, cached in (
            (64, 128, torch.empty(16), dtype),
            (128, 2048, None, dtype),
            (128, None, None, torch.float8_e4m3fn),
        ):
            sizes = {"heads": 16, "kv_heads": 2, "head_dim": dim, "page_size": 64, "window": window}
            backend = paged.Backend(
                AttentionShape(**sizes, latent=False, max_sequences=4, dtype=dtype)
            )
            queries, cache = (
                torch.empty(2048, 16, dim, dtype=dtype),
                torch.empty(2, 9, 2, 64, dim, dtype=cached),
            )
            softmax = SoftmaxParams(0.1, window, sinks=sinks)
            empty_work(backend, shape).attend(queries, *cache, softmax, "plain")
    shared = [kernel.metadata.shared for kernel in kernels if kernel.name == "pipelined_flash"]
    return shared, exposed_barriers(kernels)


@without_a_gpu
def test_pipelined_attention_takes_windows_sinks_and_an_fp8_cache():
    shared, exposed = in_compiling_process(compile_pipelined_attention)
    assert len(shared) == 3 and max(shared) <= 227 * 1024
    assert exposed == []


def compile_pipelined_latents():
    from partita_kernels.attention import paged
    from partita_kernels.attention.interface import AttentionShape, SoftmaxParams, StepShape
    from partita_kernels.compiling import compile_for
    from partita_kernels.launch import precompiling

    compile_for(STAND_INS[90])
    sizes = {"heads": 16, "kv_heads": 1, "head_dim": 512, "page_size": 64, "max_sequences": 64}
    backend = paged.Backend(AttentionShape(**sizes, latent=True, loose=True, dtype=torch.bfloat16))
    with torch.device("meta"), precompiling() as kernels:
        for tokens in (4, 64):
            shape = StepShape(tokens, mixed=False)
            plain, rotated, cache, up = (
                torch.empty(size, dtype=torch.bfloat16)
                for size in ((tokens, 16, 128), (tokens, 16, 64), (9, 1, 64, 576), (16, 256, 512))
            )
            softmax = SoftmaxParams(0.1, sinks=torch.empty(16))
            empty_work(backend, shape).attend_latent(plain, rotated, None, cache, up, softmax)
    shared = [kernel.metadata.shared for kernel in kernels if kernel.name == "pipelined_latent"]
    return shared, exposed_barriers(kernels)


@without_a_gpu
def test_pipelined_latents_fit_and_keep_their_barriers_apart():
    shared, exposed = in_compiling_process(compile_pipelined_latents)
    assert len(shared) == 2 and max(shared) <= 227 * 1024
    assert exposed == []


def compile_sparse_attention(sm, *variants):
    """At DeepSeek V3.2's sizes. A variant is a dtype, the cache's, and the heads of a rank."""
    from partita_kernels.attention import sparse
    from partita_kernels.attention.interface import AttentionShape, SoftmaxParams, StepShape
    from partita_kernels.compiling import compile_for
    from partita_kernels.indexer import fused
    from partita_kernels.indexer.reference import Lookup
    from partita_kernels.launch import precompiling, why_too_large

    def launch_all(tokens, dtype, cached, heads):
        def empty(*shape, dtype=dtype):
            return torch.empty(shape, dtype=dtype)

        rows, angles = empty(tokens, dtype=torch.int32), torch.empty(tokens, 2, 32)
        lookup = Lookup(rows, rows, empty(4, 9, dtype=torch.int32), 64)
        keys, latents = (empty(9, 1, 64, width, dtype=cached) for width in (128, 576))
        stored = empty(tokens, 128), angles, rows.long(), keys
        fused.norm_rope_and_store(*stored, norm=torch.empty(2, 128), eps=0.1, interleaved=False)
        asked = empty(tokens, 64, 128), torch.empty(tokens, 1, 64), angles, keys, lookup
        slots = fused.slots_of(fused.choose(*asked, top_k=2048, interleaved=False), lookup)
        sizes = {"heads": heads, "kv_heads": 1, "head_dim": 512, "page_size": 64, "top_k": 2048}
        sizes |= {"max_sequences": 8, "fp8": cached != dtype}
        backend = sparse.Backend(AttentionShape(**sizes, latent=True, dtype=dtype))
        shape = StepShape(tokens, mixed=tokens > 8)
        work = backend.bind(shape, empty(backend.words(shape), dtype=torch.int32), rows, slots)
        queries = empty(tokens, heads, 128), empty(tokens, heads, 64)
        work.attend_latent(*queries, None, latents, empty(heads, 256, 512), SoftmaxParams(0.1))

    compile_for(STAND_INS[int(sm)])
    with torch.device("meta"), precompiling() as kernels:
        for tokens, variant in itertools.product((8, 1024), variants):
            *types, heads = variant.split(",")
            launch_all(tokens, *(getattr(torch, name) for name in types), int(heads))
    return sorted({kernel.name for kernel in kernels}), why_too_large(kernels)


@pytest.mark.slow
@without_a_gpu
@pytest.mark.parametrize("sm", GPUS)
def test_sparse_attention_fits_its_gpu(sm):
    variants = ["bfloat16,bfloat16,16", "bfloat16,float8_e4m3fn,128"][: 1 + (sm >= 89)]
    names, refusal = in_compiling_process(compile_sparse_attention, sm, *variants)
    assert refusal is None
    assert {"_store_index_keys", "_shortlist", "_merge_shortlists", "tiled_flash"} <= set(names)


def compile_block_sparse(sm, *variants):
    """At MiniMax M3's sizes. A variant is a dtype, the cache's, and a rank's heads and KV heads."""
    from partita_kernels.block_sparse import fused
    from partita_kernels.block_sparse.reference import Budget
    from partita_kernels.compiling import compile_for
    from partita_kernels.indexer.reference import Lookup
    from partita_kernels.launch import precompiling, why_too_large
    from partita_kernels.rope.fused import rope_and_store

    def launch_all(tokens, dtype, cached, heads, kv_heads):
        rows, table = (torch.empty(shape, dtype=torch.int32) for shape in (tokens, (4, 9)))
        lookup, norms = Lookup(rows, rows, table, 64), tuple(torch.empty(2, 128, dtype=dtype))
        index, keys = (torch.empty(9, count, 64, 128, dtype=cached) for count in (1, kv_heads))
        projected = torch.empty(tokens, (kv_heads + 1) * 128, dtype=dtype)
        stored = torch.empty(tokens, 2, 32), rows.long(), index, index[..., :0]
        asking = rope_and_store(projected, *stored, norms, 0.1, False, norm_offset=1.0)
        chosen = fused.choose(asking, index, lookup, Budget(128, 16, 1))
        queries = torch.empty(tokens, heads, 128, dtype=dtype)
        fused.attend(queries, keys, keys, chosen, lookup, block=128, scale=0.1)

    compile_for(STAND_INS[int(sm)])
    with torch.device("meta"), precompiling() as kernels:
        for tokens, variant in itertools.product((8, 1024), variants):
            *types, heads, kv_heads = variant.split(",")
            launch_all(tokens, *(getattr(torch, name) for name in types), int(heads), int(kv_heads))
    return sorted({kernel.name for kernel in kernels}), why_too_large(kernels)


@pytest.mark.slow
@without_a_gpu
@pytest.mark.parametrize("sm", GPUS)
def test_block_sparse_attention_fits_its_gpu(sm):
    variants = ["bfloat16,bfloat16,8,1", "bfloat16,bfloat16,64,4"]
    variants += ["bfloat16,float8_e4m3fn,32,2"] * (sm >= 89)
    variants += ["float32,float32,16,1"] * (sm in (89, 90))
    names, refusal = in_compiling_process(compile_block_sparse, sm, *variants)
    assert refusal is None
    assert {"_score_blocks", "_merge_blocks", "_attend_blocks", "_join_parts"} <= set(names)


def compile_all_reduce(sm):
    from partita_kernels.all_reduce.fused import FusedAllReduce, inbox_shape
    from partita_kernels.compiling import compile_for
    from partita_kernels.launch import precompiling, why_too_large

    compile_for(STAND_INS[int(sm)])
    with torch.device("meta"), precompiling() as kernels:
        x = torch.empty(2, 3, 7168, dtype=torch.bfloat16)
        end = FusedAllReduce.over([x.new_empty(inbox_shape(8, 2, 7168))] * 8, 0, 1.0)
        end.add_norm(x, x.new_empty(2, 7168), x[0, 0], 1e-6, scalar=x[0, 0], encoding="int8")
        end.sum(x.float())
    loads = [kernel.asm["ptx"].count("ld.volatile.global.v4") for kernel in kernels]
    return loads, why_too_large(kernels)


@without_a_gpu
@pytest.mark.parametrize("sm", [90, *(wide(sm) for sm in GPUS if sm != 90)])
def test_the_all_reduce_polls_each_rank_once_in_wide_loads(sm):
    """Were a load repeated, one copy could miss a row that the other had seen arrive."""
    assert in_compiling_process(compile_all_reduce, sm) == [[16, 16], None]


def parse_in_threads():
    """Garbage whose finaliser lets another thread in, in the middle of a parse."""
    from partita_kernels.gemm.tile import tile_matmul

    class Litter:
        def __init__(self):
            self.cycle = self

        def __del__(self):
            time.sleep(0.001)

    def parse(depth):
        if depth:
            return parse(depth - 1)
        Litter()
        return tile_matmul.parse().body[0].name

    with ThreadPoolExecutor(4) as pool:
        return sorted(set(pool.map(parse, range(100))))


def test_kernels_can_be_parsed_in_several_threads():
    assert in_compiling_process(parse_in_threads) == ["tile_matmul"]


def compile_into(folder, access, *widths):
    """Whether the folder could be written to, and for each kernel whether it was found."""
    import triton

    from partita_kernels.activation.fused import gated
    from partita_kernels.cache_folder import use_cache_folder
    from partita_kernels.compiling import compile_for
    from partita_kernels.launch import precompiling

    hits = []
    triton.knobs.compilation.listener = lambda cache_hit, **_: hits.append(cache_hit)
    # Permissions would not stop root.
    with patch("os.access", return_value=access == "write"):
        writable = use_cache_folder(Path(folder))
    compile_for(STAND_INS[90])
    for width in map(int, widths):
        with precompiling():
            gated(torch.empty(1, width, device="meta"), "silu")
    return writable, hits


def test_a_cache_folder_may_be_shared_or_read_only(tmp_path):
    folder, scratch = tmp_path / "triton", tmp_path / "tmp"
    scratch.mkdir()

    def start(access, *widths):
        return in_compiling_process(compile_into, folder, access, *widths, TMPDIR=str(scratch))

    with ThreadPoolExecutor(2) as pool:
        assert all(writable for writable, _ in pool.map(start, ["write"] * 2, [64] * 2))
    stored = sorted(folder.rglob("*"))
    assert start("read", 64, 128) == [False, [True, False]]
    assert start("read", 64, 128) == [False, [True, True]]
    assert sorted(folder.rglob("*")) == stored
    assert len(list(scratch.glob("partita-kernels-*"))) == 1


if __name__ == "__main__":
    print(json.dumps(globals()[sys.argv[1]](*sys.argv[2:])))
