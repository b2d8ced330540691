"""The flags of vLLM 0.36 and SGLang 1.0, and earlier names that are still widely pasted."""

from framework.config.migrate.pasted import Peer, json_or_text
from framework.config.migrate.rules import (
    NOT_NEEDED,
    NoEquivalent,
    Rule,
    Settings,
    choice,
    instead,
    json_object,
    mapping,
    number,
    numeric,
    one,
    same,
    switch,
    text,
)

# What a flag means only together with others. `combine` turns these into keys.
BLOCKS = "blocks"
HOST_GIB_IN_ALL = "host GiB in all"
ATTENTION_DP = "attention dp"
DP_IS_ATTENTION = "dp is attention dp"
EP = "ep"
DRAFT_TREE = "draft tree"

SECRET_VARIABLES = {
    "--api-key": "PARTITA_API_KEY",
    "--admin-api-key": "PARTITA_ADMIN_KEY",
    "--hf-token": "HF_TOKEN",
}
CAVEATS = {
    "--mem-fraction-static": "memory_fraction also covers the workspace, so it can be higher",
    "--max-num-queued-reqs": "scheduler.max_queued does not count running requests",
    "--seed": "seed is for random weights; a request brings its own for sampling",
    "--random-seed": "seed is for random weights; a request brings its own for sampling",
}


def _max_len(values: list[str]) -> Settings:
    return {} if one(values) in ("-1", "auto") else {"model.max_len": number(values[0])}


def _served_names(values: list[str]) -> Settings:
    aliases = {"model.aliases": values[1:]} if values[1:] else {}
    return {"model.served_name": one(values[:1])} | aliases


def _origins(values: list[str]) -> Settings:
    listed = json_or_text(values[0]) if len(values) == 1 else None
    return {"server.allowed_origins": listed if isinstance(listed, list) else values}


def _adapters(values: list[str]) -> Settings:
    """Each is name=path, a JSON object, or a path that is its own name."""
    settings: Settings = {}
    for value in values:
        if isinstance(fields := json_or_text(value), dict):
            name, path = (fields.get(key, fields.get(f"lora_{key}")) for key in ("name", "path"))
        elif "=" in value:
            name, path = value.split("=", 1)
        else:
            name, path = value, value
        settings[f"lora.adapters.{name}"] = path
    return settings


def _method(values: list[str]) -> Settings:
    methods = same("ngram", "mtp", "eagle", "eagle3", "dflash") | {
        "nextn": "mtp",
        "ngram_gpu": "ngram",
    }
    return choice("speculative", methods)(["mtp"] if one(values).endswith("_mtp") else values)


def _speculative_config(values: list[str]) -> Settings:
    fields = json_object(values)
    if "method" not in fields:
        raise NoEquivalent('give its "method"')
    settings = _method([str(fields.pop("method"))])
    for field, key in {"model": "path", "num_speculative_tokens": "tokens"}.items():
        if field in fields:
            settings[f"speculative.{key}"] = fields.pop(field)
    if fields:
        raise NoEquivalent(f"for {', '.join(fields)}", settings)
    return settings


def _events(values: list[str]) -> Settings:
    fields = json_object(values)
    if fields.pop("enable_kv_cache_events", True) is False or fields.pop("publisher", "") == "null":
        return {}
    settings = {"cache.events": fields.pop("endpoint", "tcp://*:5557")}
    if fields:
        raise NoEquivalent(f"for {', '.join(fields)}", settings)
    return settings


ATTENTION = same("flashinfer", "triton") | {"triton_attn": "triton", "torch_native": "torch"}
DTYPES = same("bfloat16", "float16", "float32") | {"half": "float16", "float": "float32"}
CACHE_DTYPES = {"fp8": "fp8", "fp8_e4m3": "fp8"} | dict.fromkeys(("auto", "bfloat16", "bf16"))
STORED_FORMATS = (
    *("compressed-tensors", "modelopt", "modelopt_fp8", "modelopt_fp4", "modelopt_mixed"),
    *("awq", "awq_marlin", "gptq", "gptq_marlin", "moe_wna16", "mxfp4"),
)
FORMATS = same("fp8", "w8a8_int8") | {"w8a8_fp8": "fp8"} | dict.fromkeys(STORED_FORMATS)
MOE = same("triton", "flashinfer_cutlass") | {"triton_kernel": "triton_kernels", "auto": None}
EAGER = switch({"cuda_graphs": False})

BOTH: dict[str, Rule] = {
    "--model": text("model.path"),
    "--revision": text("model.revision"),
    "--served-model-name": _served_names,
    "--dtype": choice("dtype", DTYPES | {"auto": None}),
    "--quantization -q": choice("quant", FORMATS),
    "--load-format": choice(
        "model.weights", {"dummy": "random", "auto": None, "safetensors": None}
    ),
    "--chat-template": text("model.chat_template"),
    "--kv-cache-dtype": choice("cache.dtype", CACHE_DTYPES),
    "--kv-events-config": _events,
    "--attention-backend": choice("attention", ATTENTION),
    "--device": choice("device", same("cpu", "cuda") | {"auto": None}),
    "--tensor-parallel-size -tp --tp-size": numeric("tp"),
    "--pipeline-parallel-size -pp --pp-size": numeric("pp"),
    "--data-parallel-size -dp --dp-size": numeric("dp"),
    "--enable-lora": switch({"lora": "triton"}),
    "--max-lora-rank": numeric("lora.max_rank"),
    "--host": text("server.host"),
    "--port": numeric("server.port"),
    "--tool-call-parser --reasoning-parser --enable-return-routed-experts": NOT_NEEDED,
    "--trust-remote-code": instead("a checkpoint's code is never run"),
    "--download-dir": instead("set the variable HF_HOME"),
    "--nnodes --node-rank --master-addr --master-port --dist-init-addr": instead(
        "start it with torchrun, as in docs/parallelism.md"
    ),
    "--enable-eplb": instead("POST to /rebalance_experts"),
}
VLLM: dict[str, Rule] = {
    "--max-model-len": _max_len,
    "--seed": numeric("seed"),
    "--hf-overrides": mapping("model.config_overrides"),
    "--override-generation-config": mapping("model.generation_overrides"),
    "--gpu-memory-utilization --device-memory-utilization": numeric("memory_fraction"),
    "--num-gpu-blocks-override": numeric(BLOCKS),
    "--block-size": numeric("cache.page_size"),
    "--no-enable-prefix-caching": switch({"cache": "none"}),
    "--kv-offloading-size": numeric(HOST_GIB_IN_ALL),
    "--max-num-batched-tokens": numeric("scheduler.max_batch_tokens"),
    "--max-num-seqs": numeric("scheduler.max_running"),
    "--max-num-queued-reqs": numeric("scheduler.max_queued"),
    "--enforce-eager": EAGER,
    "--moe-backend": choice("moe", MOE),
    "--enable-expert-parallel -ep": switch({"parallel": "expert"}),
    "--lora-modules": _adapters,
    "--max-loras": numeric("lora.slots"),
    "--speculative-config -sc": _speculative_config,
    "--spec-method": _method,
    "--spec-model": text("speculative.path"),
    "--spec-tokens": numeric("speculative.tokens"),
    "--allowed-origins": _origins,
    "--max-logprobs": numeric("server.limits.logprobs"),
    "--disable-log-stats": switch({"server.status_seconds": 0}),
    "--disable-uvicorn-access-log": switch({"server.access_log": "none"}),
    "--shutdown-timeout": numeric("server.drain_seconds"),
    "--enable-auto-tool-choice --enable-prefix-caching --enable-chunked-prefill": NOT_NEEDED,
    "--async-scheduling --scheduling-policy --enable-sleep-mode": NOT_NEEDED,
    "--enable-prompt-tokens-details --no-enforce-eager --no-trust-remote-code": NOT_NEEDED,
}
SGLANG: dict[str, Rule] = {
    "--model-path": text("model.path"),
    "--context-length": _max_len,
    "--random-seed": numeric("seed"),
    "--json-model-override-args": mapping("model.config_overrides"),
    "--preferred-sampling-params": mapping("model.generation_overrides"),
    "--mem-fraction-static": numeric("memory_fraction"),
    "--max-total-tokens": numeric("cache.pool_tokens"),
    "--page-size": numeric("cache.page_size"),
    "--disable-radix-cache": switch({"cache": "none"}),
    "--radix-eviction-policy": choice("cache.eviction", same("lru", "lfu")),
    "--enable-hierarchical-cache --enable-hicache": switch({"cache": "hierarchical"}),
    "--hicache-size": numeric("cache.host_gb"),
    "--hicache-write-policy": text("cache.write_policy"),
    "--chunked-prefill-size": numeric("scheduler.max_batch_tokens"),
    "--max-running-requests": numeric("scheduler.max_running"),
    "--max-queued-requests": numeric("scheduler.max_queued"),
    "--schedule-policy": choice("scheduler.order", {"fcfs": None, "lpm": "longest_prefix"}),
    "--watchdog-timeout": numeric("scheduler.watchdog_seconds"),
    "--disable-decode-cuda-graph --disable-cuda-graph": EAGER,
    "--disable-prefill-cuda-graph": instead("cuda_graphs=false is for all steps"),
    "--enable-deterministic-inference": switch({"deterministic": True}),
    "--moe-runner-backend": choice("moe", MOE),
    "--sampling-backend": choice("sampler", {"flashinfer": "flashinfer", "pytorch": "torch"}),
    "--attn-dp-size --attention-data-parallel-size": numeric(ATTENTION_DP),
    "--enable-dp-attention": switch({DP_IS_ATTENTION: True}),
    "--ep-size --expert-parallel-size --ep": numeric(EP),
    "--ep-num-redundant-experts": numeric("parallel.redundant_experts"),
    "--load-balance-method": choice(
        "parallel.routing",
        {"auto": None, "round_robin": "round_robin", "total_requests": "shortest_queue"},
    ),
    "--lora-paths": _adapters,
    "--max-device-loras --max-loras-per-batch": numeric("lora.slots"),
    "--speculative-algorithm": _method,
    "--speculative-draft-model-path --speculative-draft-model": text("speculative.path"),
    "--speculative-num-steps": numeric("speculative.tokens"),
    "--speculative-num-draft-tokens": numeric(DRAFT_TREE),
    "--log-level": choice("server.log_level", same("debug", "info", "warning", "error")),
    "--speculative-eagle-topk": choice("", {"1": None}),
    "--enable-mixed-chunk --enable-metrics --enable-memory-saver --is-embedding": NOT_NEEDED,
    "--enable-weights-cpu-backup --enable-cache-report --speculative-adaptive": NOT_NEEDED,
}


def rules_of(peer: Peer) -> dict[str, Rule]:
    table = BOTH | (VLLM if peer == "vLLM" else SGLANG)
    return {name: rule for names, rule in table.items() for name in names.split()}
