import json

import numpy as np
import pytest
import torch
from tokenizers import Tokenizer

from framework.config.compose import compose
from framework.errors import ConfigError
from framework.measure.accuracy import plan_reference, read_documents
from framework.measure.scores import Scores, divergences
from framework.tasks.eval import run
from tests.support.checkpoints import random_model

TEXT = "The tide comes in twice a day.\n\nIt goes out twice, too, and the boats lie on the mud."


def scores(logits, top):
    logprobs = logits.log_softmax(-1)
    best = logprobs.topk(top)
    return Scores(logprobs[:, 0].numpy(), best.indices.numpy(), best.values.numpy())


def exact_kl(p, q):
    return (p.softmax(-1) * (p.log_softmax(-1) - q.log_softmax(-1))).sum(-1).numpy()


@pytest.mark.parametrize(("keep", "noise", "least"), [(1, 0.2, 0.85), (0, 4, 0.3)])
def test_kl_is_a_close_lower_bound_also_for_a_broken_model(keep, noise, least):
    generator = torch.Generator().manual_seed(0)
    p = 4 * torch.randn(40, 20000, generator=generator)
    q = keep * p + noise * torch.randn(p.shape, generator=generator)
    bound, exact = divergences(scores(p, 256), scores(q, 256)), exact_kl(p, q)
    assert np.all(bound <= exact + 1e-5) and bound.mean() > least * exact.mean()
    assert not divergences(scores(p, 256), scores(p, 256)).any()


def test_the_figures_equal_those_from_transformers(partita, checkpoints, write, tmp_path):
    write("text.txt", TEXT.replace("\n", "\r\n").encode("utf-8-sig"))
    command = [
        *("task=eval", "device=cpu", "input=text.txt", "task.window=50", "cache_dir=cache"),
        f"model.path={checkpoints('qwen3')}",
        f"task.reference.model.path={checkpoints('llama')}",
        "output=out.json",
    ]
    first = partita(*command)
    assert first.returncode == 0, first.stderr
    found = json.loads((tmp_path / "out.json").read_text())["accuracy"]

    tokenizer = Tokenizer.from_file(str(checkpoints("llama") / "tokenizer.json"))
    windows = torch.tensor(tokenizer.encode(TEXT).ids).split(50)
    targets = torch.cat([window[1:] for window in windows])
    with torch.no_grad():
        reference, own = (
            torch.cat([model(window[None]).logits[0, :-1] for window in windows])
            for model in map(random_model, ("llama", "qwen3"))
        )
    for key, logits in {"perplexity": own, "reference_perplexity": reference}.items():
        loss = torch.nn.functional.cross_entropy(logits, targets)
        assert found[key] == pytest.approx(loss.exp().item(), rel=1e-3)
    assert found["tokens"] == len(targets)
    agreeing = (own.argmax(-1) == reference.argmax(-1)).double().mean().item()
    assert found["top1_agreement"] == pytest.approx(agreeing)
    assert 0.5 < found["kl"] / exact_kl(reference, own).mean() <= 1

    again = partita(*command)
    assert again.stdout == first.stdout
    assert "Starting the reference" in first.stderr and "Starting the ref" not in again.stderr


def test_the_reference_drops_what_could_cost_accuracy_or_memory():
    choices = ["quant=torchao", "quant.scheme=fp8_weight_only", "cache.dtype=fp8", "lora=torch"]
    choices += ["speculative=ngram", "speculative.tokens=2"]
    common = ["device=cpu", "model.weights=random"]
    plans = [plan_reference(compose(each), {})[1] for each in (common, common + choices)]
    assert plans[0] == plans[1]
    assert (plans[1].quantization.name, plans[1].speculation, plans[1].lora) == ("none", None, None)


def test_a_jsonl_file_holds_one_document_a_line(write):
    file = write("docs.jsonl", '\ufeff{"text": "a\\nb", "id": 3}\r\n\r\n"c"\r\n')
    assert read_documents(str(file)) == ["a\nb", "c"]


@pytest.mark.parametrize(
    ("overrides", "expected"),
    [
        (["input=absent.txt"], "input=.*absent.txt cannot be read"),
        (["input=one.txt"], "too short"),
        (["input=bad.jsonl"], 'line 2: use {"text"'),
        (["task.reference.qant=fp8"], "task.reference: qant is not a key; did you mean quant"),
        (["model.weights=random"], "has no accuracy to measure"),
    ],
)
def test_refusals_come_before_any_server(checkpoints, write, monkeypatch, overrides, expected):
    write("bad.jsonl", '"a"\n[1]\n')
    monkeypatch.chdir(write("one.txt", "a").parent)
    with pytest.raises(ConfigError, match=expected):
        run(compose(["task=eval", "device=cpu", f"model.path={checkpoints('llama')}", *overrides]))
