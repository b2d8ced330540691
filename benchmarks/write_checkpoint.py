"""Write a seeded random checkpoint with a published model's shapes and format, to measure speed.

    python benchmarks/write_checkpoint.py MODEL FOLDER [--set key=json ...]

Any engine can load it. The embedding dominates the residual, so routing depends on the token and
spreads over all experts; tiny weights would send every token to the same few. It has no MTP layer
and no vision tower. The values come from the GPU's generator where there is one.
"""

import argparse
import itertools
import json
import math
import string
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import torch
from checkpoint_shapes import NARROW, Config, Shapes, is_hybrid, layer_shapes, outer_shapes, root
from models import MODELS, Model, published_config
from safetensors.torch import save_file
from tokenizers import Tokenizer, decoders, models, pre_tokenizers

Tensors = dict[str, torch.Tensor]

BLOCK = 128
FP8_MAX = 448.0
BRANCH_GAIN = 0.1  # what one attention or MLP branch adds to a unit residual
BOS, EOS = "<|bos|>", "<|eos|>"
CHAT_TEMPLATE = (
    "{% for m in messages %}{{ m.role }}: {{ m.content }}\n{% endfor %}"
    "{% if add_generation_prompt %}assistant:{% endif %}"
)


def compressed_tensors(layout: str, **group: Config) -> Config:
    return {
        "quant_method": "compressed-tensors",
        "format": layout,
        "quantization_status": "compressed",
        "ignore": ["lm_head", "re:.*mlp.gate$"],
        "config_groups": {"group_0": {"targets": ["Linear"], **group}},
    }


def integers(bits: int, **scales: object) -> Config:
    return {"num_bits": bits, "type": "int", "symmetric": True, **scales}


QUANTIZATION_CONFIGS: dict[str, Config] = {
    "fp8_block": {
        "quant_method": "fp8",
        "fmt": "e4m3",
        "activation_scheme": "dynamic",
        "weight_block_size": [BLOCK, BLOCK],
    },
    "w8a8_int8": compressed_tensors(
        "int-quantized",
        weights=integers(8, strategy="channel", dynamic=False),
        input_activations=integers(8, strategy="token", dynamic=True),
    ),
    "w4a16": compressed_tensors(
        "pack-quantized", weights=integers(4, strategy="group", group_size=BLOCK, dynamic=False)
    ),
}


def quantize_projection(name: str, weight: torch.Tensor, quant: str) -> Tensors:
    if quant == "w8a8_int8":
        scale = weight.abs().amax(dim=1, keepdim=True) / 127
        return {name: (weight / scale).round().to(torch.int8), f"{name}_scale": scale}
    if quant == "fp8_block":
        rows, cols = weight.shape
        padded = torch.nn.functional.pad(weight, (0, -cols % BLOCK, 0, -rows % BLOCK))
        blocks = padded.view(-1, BLOCK, padded.shape[1] // BLOCK, BLOCK)
        scale = blocks.abs().amax(dim=(1, 3), keepdim=True) / FP8_MAX
        values = (blocks / scale).view_as(padded)[:rows, :cols].to(torch.float8_e4m3fn)
        return {name: values.contiguous(), f"{name}_scale_inv": scale[:, 0, :, 0].contiguous()}
    if quant == "w4a16":
        groups = weight.unflatten(1, (-1, BLOCK))
        scale = (groups.abs().amax(dim=2, keepdim=True) / 7).bfloat16()
        values = ((groups / scale).round().clamp(-8, 7) + 8).to(torch.uint8).flatten(1)
        packed = (values[:, ::2] | values[:, 1::2] << 4).view(torch.int32)
        shape = torch.tensor(weight.shape)
        return {f"{name}_packed": packed, f"{name}_scale": scale[..., 0], f"{name}_shape": shape}
    return {name: weight.bfloat16()}


def random_tensors(c: Config, shapes: Shapes, model: Model, seed: int) -> Tensors:
    device = "cuda" if torch.cuda.is_available() else "cpu"
    rng = torch.Generator(device).manual_seed(seed)
    tensors: Tensors = {}
    for name, shape in shapes:
        noise = torch.randn(shape, generator=rng, device=device)
        if name.endswith("_blocks"):
            tensors[name] = torch.randint(256, shape, generator=rng, device=device).to(torch.uint8)
        elif name.endswith("_scales"):  # powers of two; a random E2M1 code has a size of about 3
            gain = (BRANCH_GAIN if "down_proj" in name else 1.0) / 3 / (32 * shape[-1]) ** 0.5
            tensors[name] = (127 + math.log2(gain) + 0.5 * noise).round().to(torch.uint8)
        elif name.endswith(("A_log", "dt_bias")):  # a state lasts for tens of tokens
            tensors[name] = (noise - 2).bfloat16()
        elif name.endswith("correction_bias"):
            tensors[name] = 0.01 * noise
        elif name.endswith("bias"):
            tensors[name] = (0.01 * noise).bfloat16()
        elif len(shape) == 1:
            adds_one = is_hybrid(c) and "linear_attn" not in name  # these norms scale by 1 + weight
            tensors[name] = ((not adds_one) + 0.05 * noise).bfloat16()
        elif "embed_tokens" in name and not c.get("tie_word_embeddings"):
            tensors[name] = noise.bfloat16()
        elif "_proj" in name:
            module = name.split(".")[-2]
            gain = BRANCH_GAIN if module in ("o_proj", "out_proj", "down_proj") else 1.0
            scheme = "none" if module in (*model.keep, *NARROW) else model.quant
            tensors |= quantize_projection(name, noise * gain * shape[1] ** -0.5, scheme)
        else:
            tensors[name] = (noise * shape[-1] ** -0.5).bfloat16()
    return {name: tensor.cpu() for name, tensor in tensors.items()}


def write_tokenizer(out: Path, vocab_size: int) -> None:
    """A byte-level BPE whose merged tokens are short lower-case words."""
    tokens = [BOS, EOS, *sorted(pre_tokenizers.ByteLevel.alphabet())]
    words = (
        "Ġ" + "".join(letters)
        for length in itertools.count(1)
        for letters in itertools.product(string.ascii_lowercase, repeat=length)
    )
    merged = list(itertools.islice(words, vocab_size - len(tokens)))
    vocab = {token: index for index, token in enumerate(tokens + merged)}
    tokenizer = Tokenizer(models.BPE(vocab, [(word[:-1], word[-1]) for word in merged]))
    tokenizer.pre_tokenizer = pre_tokenizers.ByteLevel(add_prefix_space=False)
    tokenizer.decoder = decoders.ByteLevel()
    tokenizer.add_special_tokens([BOS, EOS])
    tokenizer.save(str(out / "tokenizer.json"))
    settings = {"tokenizer_class": "PreTrainedTokenizerFast", "bos_token": BOS, "eos_token": EOS,
                "chat_template": CHAT_TEMPLATE}  # fmt: skip
    (out / "tokenizer_config.json").write_text(json.dumps(settings, indent=1))


def quantization_config(text: Config, model: Model) -> Config:
    described = QUANTIZATION_CONFIGS[model.quant]
    key = "modules_to_not_convert" if model.quant == "fp8_block" else "ignore"
    kept = described.get(key, [])
    if is_hybrid(text):
        names = ["linear_attn.conv1d", "mlp.gate", "mlp.shared_expert_gate"]
        names += [f"linear_attn.{name}" for name in NARROW]
        layers = range(text["num_hidden_layers"])
        kept = ["lm_head", *(f"{root(text)}.layers.{i}.{name}" for i in layers for name in names)]
    kept = [*kept, *(f"re:.*{name}$" for name in model.keep)]
    return described | {key: kept} if kept else described


def write_checkpoint(model: Model, out: Path) -> None:
    whole = published_config(model)
    c = whole.get("text_config", whole)
    if model.quant != "none":
        whole["quantization_config"] = quantization_config(c, model)
    out.mkdir(parents=True, exist_ok=True)
    groups = [outer_shapes(c), *(layer_shapes(c, i) for i in range(c["num_hidden_layers"]))]

    def write_shard(index: int) -> dict[str, str]:
        file = f"model-{index + 1:05}-of-{len(groups):05}.safetensors"
        tensors = random_tensors(c, groups[index], model, seed=index)
        save_file(tensors, out / file, metadata={"format": "pt"})
        return dict.fromkeys(tensors, file)

    with ThreadPoolExecutor(4) as pool:
        shards = list(pool.map(write_shard, range(len(groups))))
    index = {"metadata": {}, "weight_map": {k: v for shard in shards for k, v in shard.items()}}
    (out / "model.safetensors.index.json").write_text(json.dumps(index))
    (out / "config.json").write_text(json.dumps(whole, indent=1))
    write_tokenizer(out, c["vocab_size"])


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("model", choices=MODELS)
    parser.add_argument("folder", type=Path)
    parser.add_argument("--set", nargs="*", default=[], metavar="KEY=JSON", help="change a size")
    args = parser.parse_args()
    model = MODELS[args.model]
    changes = {key: json.loads(value) for key, value in (item.split("=", 1) for item in args.set)}
    write_checkpoint(model._replace(changes=model.changes | changes), args.folder)


if __name__ == "__main__":
    main()
