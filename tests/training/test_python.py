"""The same from `LLM`, and adapters in a file of requests."""

import copy
import json

import pytest
import torch
from safetensors.torch import save

from framework.factory import buckets
from framework.server.batch.files import read_lines
from framework.server.batch.lines import Answerer
from partita import LLM, PartitaError, RequestError
from tests.support.engine import reference_model
from tests.training.support import (
    GREEDY,
    PROMPT,
    assert_generates,
    retrained,
    tensors_in,
)


def test_updates_sleep_and_adapters(checkpoints, tmp_path, monkeypatch):
    from peft import LoraConfig, get_peft_model

    old = checkpoints("qwen2")  # its head is tied, so a state_dict holds one tensor twice
    new = retrained(old, tmp_path / "new")
    settings = LoraConfig(r=4, target_modules="all-linear", init_lora_weights=False)
    tuned = get_peft_model(copy.deepcopy(reference_model(old)), settings).eval()
    tuned.save_pretrained(tmp_path / "a")
    monkeypatch.setattr(buckets, "BUCKET_BYTES", 300_000)
    lora = ("lora=torch", f"lora.adapters.a={tmp_path / 'a'}")
    with LLM(f"model.path={old}", "device=cpu", "speculative=ngram", *lora) as llm:
        adapted = assert_generates(llm, tuned, "default", lora_path="a")
        assert_generates(llm, tuned, "default", model="a")
        assert llm.embed(PROMPT, lora_path="a") != llm.embed(PROMPT)
        plain = assert_generates(llm, old, "default")

        line = {"prompt": PROMPT, "max_tokens": 6, "return_token_ids": True} | GREEDY
        choices = [{"model": "a"}, {"lora_path": "a"}, {"model": "gpt-4"}]
        (tmp_path / "in").write_text("\n".join(json.dumps(line | each) for each in choices))
        answerer = Answerer(llm._service.frontend, {}, None)
        records = [llm._service.wait(answerer.record(x)) for x in read_lines(tmp_path / "in")]
        assert [r["choices"][0]["token_ids"] for r in records] == [adapted, adapted, plain]

        state = reference_model(new).state_dict()
        with pytest.raises(PartitaError, match=r"model\.norm\.weight"):  # in the last bucket
            llm.update_weights(state | {"model.norm.weight": torch.ones(3)})
        with pytest.raises(RequestError, match="weights"):
            llm.update_weights({"model.norm.weight": [1.0]})
        assert_generates(llm, old, "default")
        llm.update_weights(state)
        assert_generates(llm, new, "1")
        llm.update_weights(save(tensors_in(old)), version="back")
        assert_generates(llm, old, "back")

        llm.sleep()
        with pytest.raises(PartitaError, match="asleep"):
            llm.generate("Hi")
        with pytest.raises(RequestError, match="memory"):
            llm.wake("graphs")
        llm.wake("weights")
        llm.update_weights(new)
        llm.wake()
        assert_generates(llm, new, "3")
