"""SmolLM2 on the CPU beside llama.cpp's server, both with float32 weights and the same threads.

    python benchmarks/cpu_peer.py --llama-server PATH [--rounds 5] [override ...]

The GGUF file is written from our checkpoint, with the `gguf` package. The servers take turns,
so that a change in the machine's speed falls on both.
"""

import argparse
import json
import operator
import os
import sys
import tempfile
from pathlib import Path
from statistics import median

import gguf
from safetensors.torch import load_file
from serving import PORT, ROOT, rates, run_workload, server, started, workload_of

sys.path.insert(0, str(ROOT))

from framework.checkpoint import fetch_metadata, fetch_weights

MODEL = "HuggingFaceTB/SmolLM2-135M-Instruct"
# Clients, requests, prompt tokens and output tokens, scaled down for a CPU.
SIZES = {"single": (1, 3, 64, 64), "batch": (32, 64, 32, 64), "prefill": (2, 4, 1024, 1)}


def write_gguf(path: Path) -> None:
    folder, writer = fetch_metadata(MODEL), gguf.GGUFWriter(path, "llama")
    config = json.loads((folder / "config.json").read_text())
    heads = {"q_proj": config["num_attention_heads"], "k_proj": config["num_key_value_heads"]}
    writer.add_block_count(config["num_hidden_layers"])
    writer.add_context_length(config["max_position_embeddings"])
    writer.add_embedding_length(config["hidden_size"])
    writer.add_feed_forward_length(config["intermediate_size"])
    writer.add_head_count(heads["q_proj"])
    writer.add_head_count_kv(heads["k_proj"])
    writer.add_rope_freq_base(config["rope_theta"])
    writer.add_layer_norm_rms_eps(config["rms_norm_eps"])
    vocabulary = json.loads((folder / "tokenizer.json").read_text())["model"]["vocab"]
    writer.add_tokenizer_model("gpt2")
    writer.add_tokenizer_pre("smollm")
    writer.add_token_list(sorted(vocabulary, key=vocabulary.get))
    gguf.SpecialVocab(folder, load_merges=True).add_to_gguf(writer)
    names = gguf.get_tensor_name_map(gguf.MODEL_ARCH.LLAMA, config["num_hidden_layers"])
    for name, tensor in load_file(fetch_weights(MODEL)[0]).items():
        if count := heads.get(name.split(".")[-2]):  # llama.cpp rotates adjacent pairs
            tensor = tensor.unflatten(0, (count, 2, -1)).transpose(1, 2).flatten(0, 2)
        writer.add_tensor(names.get_name(name, [".weight"]), tensor.float().numpy())
    writer.write_header_to_file()
    writer.write_kv_data_to_file()
    writer.write_tensors_to_file()
    writer.close()


def measure() -> dict[str, float]:
    keys = ("clients", "requests", "prompt_tokens", "output_tokens")
    result = {}
    for name, sizes in SIZES.items():
        small = [f"workload.{key}={size}" for key, size in zip(keys, sizes, strict=True)]
        result[name] = run_workload(workload_of(name, small))
    return rates(result)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("overrides", nargs="*")
    parser.add_argument("--llama-server", default="llama-server")
    parser.add_argument("--threads", default=str(os.cpu_count()))
    parser.add_argument("--rounds", type=int, default=5)
    args = parser.parse_intermixed_args()
    os.environ["OMP_NUM_THREADS"] = args.threads
    with tempfile.TemporaryDirectory() as name:
        folder = Path(name)
        write_gguf(folder / "model.gguf")
        options = f"--port {PORT} --threads {args.threads} --parallel 32 --ctx-size 36864"
        command = [args.llama_server, "--model", folder / "model.gguf", *options.split()]
        overrides, ours, peer = ["device=cpu", "dtype=float32", *args.overrides], [], []
        for _ in range(args.rounds):
            with started(command, folder / "peer.log", PORT):
                peer.append(measure())
            with server(overrides, folder / "ours.log"):
                ours.append(measure())
            print("Partita", ours[-1], "llama.cpp", peer[-1], file=sys.stderr, flush=True)
    for workload in SIZES:
        found, rival = ([each[workload] for each in rounds] for rounds in (ours, peer))
        ratios = list(map(operator.truediv, found, rival))
        print(
            f"{workload}: {median(found):,.1f} tokens/s, llama.cpp {median(rival):,.1f}; "
            f"ratio {median(ratios):.2f}, from {min(ratios):.2f} to {max(ratios):.2f}"
        )


if __name__ == "__main__":
    main()
