"""Rewrite the tables in docs/models.md, by asking the planner and the chat frontend about each row.

python scripts/model_table.py
"""

import json
import sys
import tempfile
from collections.abc import Iterator
from pathlib import Path
from typing import NamedTuple

from msgspec.structs import replace

ROOT = Path(__file__).resolve().parents[1]
sys.path.insert(0, str(ROOT))

from framework.config.compose import compose  # noqa: E402
from framework.config.library import Library  # noqa: E402
from framework.config.schema import Config  # noqa: E402
from framework.errors import ConfigError  # noqa: E402
from framework.frontend.chat.dialect import Dialect  # noqa: E402
from framework.frontend.chat.template import ChatTemplate  # noqa: E402
from framework.planner.assessment import assess  # noqa: E402
from framework.planner.hardware import find_hardware  # noqa: E402
from framework.planner.source import find_source  # noqa: E402
from scripts.pages import table, with_generated  # noqa: E402
from tests.backends.cells import libraries_installed  # noqa: E402
from tests.support.chat_templates import chat_template  # noqa: E402
from tests.support.checkpoints import BASE, FAMILIES  # noqa: E402

PAGE = ROOT / "docs" / "models.md"
MODES = {
    "`tp`": "tp=2 parallel=tensor",
    "`expert`": "tp=2 parallel=expert",
    "`dp_attention`": "tp=2 parallel=dp_attention",
    "`pp`": "pp=2",
}
DRAFTS = {
    "eagle": {},
    "eagle3": {"draft_vocab_size": 64, "eagle_aux_hidden_state_layer_ids": [0]},
    "dflash": {"block_size": 16, "mask_token_id": 0, "target_layer_ids": [0]},
}


class Row(NamedTuple):
    models: str
    types: str  # every `model_type`; the row is planned as the first
    sample: str  # the tests' small model
    templates: str
    has_mtp: bool = False  # whether its published configs declare a prediction layer


ROWS = [
    Row("Llama 2 and 3, SmolLM2", "llama", "llama", "llama3_1 smollm2"),
    Row("Llama 4", "llama4 llama4_text", "llama4_text", "llama4"),
    Row("Qwen2, Qwen2.5", "qwen2", "qwen2", "qwen2_5"),
    Row("Qwen2-MoE", "qwen2_moe", "qwen2_moe", "qwen2"),
    Row("Qwen3", "qwen3", "qwen3", "qwen3"),
    Row("Qwen3 MoE, Qwen3-Coder", "qwen3_moe", "qwen3_moe", "qwen3 qwen3_coder"),
    Row("Qwen3-Next", "qwen3_next", "qwen3_next", "qwen3_instruct_2507 qwen3_coder_next", True),
    Row("Qwen3.5 to 3.8", "qwen3_5 qwen3_5_text", "qwen3_5_text", "qwen3_6", True),
    Row("Qwen3.5 to 3.8 MoE", "qwen3_5_moe qwen3_5_moe_text", "qwen3_5_moe_text", "qwen3_6", True),
    Row("Qwen3.8-Flash-Next", "qwen4_exp qwen4_exp_text", "qwen4_exp", "qwen3_8", True),
    Row("Nemotron 3 and 3.5", "nemotron_h", "nemotron_h", "nemotron_3_nano", True),
    Row("DeepSeek V2", "deepseek_v2", "deepseek_v2", ""),
    Row("DeepSeek V3, R1", "deepseek_v3", "deepseek_v3", "deepseekv3 deepseekv3_v5", True),
    Row("DeepSeek V3.2", "deepseek_v32", "deepseek_v32", "deepseek_v32", True),
    Row("DeepSeek V4", "deepseek_v4", "deepseek_v4", "deepseek_v4", True),
    Row("Kimi K2 to K2.6", "kimi_k25 kimi_k2", "kimi_k25", "kimi_k2"),
    Row("GLM-4.5 to 4.7", "glm4_moe", "glm4_moe", "glm4moe glm4_7", True),
    Row("GLM-5 to 5.3", "glm_moe_dsa", "glm_moe_dsa", "glm5 glm5_2 glm5_3", True),
    Row("GLM-5.3-Flash", "glm5_next", "glm5_next", "glm5_3", True),
    Row("Hy4-preview", "hy_v4", "hy_v4", "hy_v4", True),
    Row("gpt-oss", "gpt_oss", "gpt_oss", "gptoss"),
    Row("Gemma 2", "gemma2", "gemma2", "gemma"),
    Row("Gemma 3", "gemma3 gemma3_text", "gemma3_text", "gemma3"),
    Row("Gemma 4 26B-A4B", "gemma4 gemma4_text", "gemma4_moe", "gemma4"),
    Row("Gemma 4 31B, 12B", "gemma4 gemma4_unified gemma4_unified_text", "gemma4_dense", "gemma4"),
    Row("Gemma 4 E2B, E4B", "gemma4", "gemma4_small", "gemma4"),
    Row("Mistral, Mistral Small 3", "mistral mistral3", "mistral", "mistral_nemo"),
    Row("Mixtral", "mixtral", "mixtral", "mistral"),
    Row("Ministral 3, Devstral 2", "ministral3 mistral3", "ministral3", "mistral_medium_3_5"),
    Row("Mistral Small 4", "mistral4 mistral3", "mistral4", "mistral_medium_3_5"),
    Row("MiniMax M2", "minimax_m2", "minimax_m2", "minimax_m2"),
    Row("MiniMax M3", "minimax_m3_vl", "minimax_m3_vl", "minimax_m3"),
    Row("MiMo-V2-Flash", "mimo_v2_flash", "mimo_v2_flash", "mimo"),
    Row("Muse Glimmer", "muse_glimmer", "muse_glimmer", "muse_glimmer"),
    Row("Phi-3, Phi-4", "phi3", "phi3", "phi3 phi4"),
    Row("Granite 3 MoE", "granitemoe", "granitemoe", "granite"),
]


def _write(folder: Path, values: dict[str, object]) -> Path:
    folder.mkdir(exist_ok=True)
    (folder / "config.json").write_text(json.dumps(values))
    return folder


def _write_sample(row: Row, folder: Path) -> None:
    """Heads are as wide as published ones, so that no format's blocks are cut."""
    values = BASE | FAMILIES[row.sample] | {"model_type": row.types.split()[0]}
    values |= {key: 128 for key in values if key.endswith("head_dim") or key == "ssm_state_size"}
    values |= {"head_dim": 128, "num_nextn_predict_layers": int(row.has_mtp)}
    values |= {"mtp_num_hidden_layers": 1} if row.has_mtp else {}
    _write(folder / "model", values)
    sizes = {"hidden_size": values["hidden_size"], "num_hidden_layers": 1, "head_dim": 128}
    for name, own in DRAFTS.items():
        _write(folder / name, BASE | sizes | own)


def _columns(folder: Path) -> list[dict[str, Config]]:
    """A config for each format, parallel mode and drafter. They read the sample in `folder`."""
    model = f"model.path={folder / 'model'} model.weights=random hardware=h100"
    base = compose(model.split())
    formats = {n: replace(base, quant=o) for n, o in base.catalog.quant.items() if o.target}
    methods = {name: f"speculative={name}" for name in ("ngram", "mtp", *DRAFTS)}
    for name in DRAFTS:
        methods[name] += f" speculative.path={folder / name}"
    return [
        {f"`{name}`": config for name, config in formats.items()},
        {name: compose(f"{model} {each}".split()) for name, each in MODES.items()},
        {f"`{name}`": compose(f"{model} {each}".split()) for name, each in methods.items()},
    ]


def _is_planned(config: Config) -> bool:
    try:
        assess(config, find_source(config, trust_preset=False), find_hardware(config, 1))
    except ConfigError:
        return False
    return True


def _cell(configs: dict[str, Config]) -> str:
    planned = [name for name, config in configs.items() if _is_planned(config)]
    refused = [name for name in configs if name not in planned]
    if len(refused) < len(planned):
        return f"all but {', '.join(refused)}" if refused else "all"
    return ", ".join(planned) or "none"


def _forms(row: Row) -> str:
    """A row that names no template has one that knows no tools."""
    sources = list(map(chat_template, row.templates.split())) or ["{{ messages[0].content }}"]
    tokens = {"bos_token": "<bos>", "eos_token": "<eos>"}
    dialects = (Dialect({"default": ChatTemplate(s, tokens)}, "auto", "auto") for s in sources)
    return ", ".join(dict.fromkeys(f"`{d.form.name}`" if d.form else "none" for d in dialects))


def _quoted(names: list[str]) -> str:
    return ", ".join(f"`{name}`" for name in names)


def _sections(folder: Path) -> Iterator[str]:
    _write_sample(ROWS[0], folder)
    columns = _columns(folder)
    heading = ["Models", "`model_type`", "Formats", "Parallel modes", "Speculation", "Tool form"]
    lines = []
    for row in ROWS:
        _write_sample(row, folder)
        lines.append([row.models, _quoted(row.types.split()), *map(_cell, columns), _forms(row)])
    yield table(heading, lines)
    formats, modes, methods = (", ".join(column) for column in columns)
    yield f"- Formats: {formats}.\n- Parallel modes: {modes}.\n- Speculation: {methods}.\n"

    library, recipes = Library(), dict[str, list[str]]()
    for name in library.options("recipe"):
        recipes.setdefault(compose([f"recipe={name}"]).model.preset.path, []).append(name)
    presets = dict[str, list[str]]()
    for name in library.options("model"):
        presets.setdefault(compose([f"model={name}"]).model.preset.path, []).append(name)
    lines = [[_quoted(own), path, _quoted(recipes.get(path, []))] for path, own in presets.items()]
    yield table(["`model=`", "Checkpoint", "`recipe=`"], lines)


def page() -> str:
    with tempfile.TemporaryDirectory() as folder, libraries_installed():
        return with_generated(PAGE, "scripts/model_table.py", list(_sections(Path(folder))))


if __name__ == "__main__":
    PAGE.write_text(page())
