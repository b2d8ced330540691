"""The example of docs/extending.md, run as that page says."""

import json

import torch

from tests.support.checkpoints import random_model, write_checkpoint
from tests.support.server import ROOT, run_command

PLUGIN = ROOT / "examples" / "plugin"


def test_a_family_and_a_backend_from_outside(tmp_path, monkeypatch):
    from transformers import AutoTokenizer

    folder, model = write_checkpoint("llama", tmp_path), random_model("llama")
    tokenizer = AutoTokenizer.from_pretrained(folder)
    config = json.loads((folder / "config.json").read_text())
    changes = {"model_type": "damped_llama", "branch_gain": 0.5}
    (folder / "config.json").write_text(json.dumps(config | changes))
    with torch.no_grad():
        for name, tensor in model.named_parameters():
            tensor *= 0.5 if "o_proj" in name or "down_proj" in name else 1
    chat = [{"role": "user", "content": "Hello"}]
    prompt = tokenizer.apply_chat_template(chat, add_generation_prompt=True, return_tensors="pt")
    tokens = model.generate(**prompt, max_new_tokens=12, do_sample=False)[0, -12:]

    monkeypatch.setenv("PYTHONPATH", str(PLUGIN))
    plugin = ("--config-dir", PLUGIN / "conf", "sampler=sorted")
    options = ("task=generate", "prompt=Hello", "task.temperature=0", "task.max_tokens=12")
    run = run_command(*plugin, f"model.path={folder}", *options)
    assert run.stdout == tokenizer.decode(tokens, skip_special_tokens=True) + "\n", run.stderr
    assert "The sorted sampler is in use" in run.stderr
    refused = run_command(*plugin, "model=qwen3_0_6b", "task=plan")
    assert refused.returncode == 2 and "sorts at most 65536" in refused.stdout + refused.stderr
