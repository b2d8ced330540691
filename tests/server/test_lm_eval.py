"""lm-eval scores a task through the server as it does through transformers."""

import json

import lm_eval
import pytest
from lm_eval.tasks import TaskManager

from tests.support.server import SMOLLM2

QUESTIONS = [
    ("The capital of France is", ["Paris", "a blue whale"]),
    ("Water boils at one hundred", ["degrees", "kittens", "naïve cafés"]),
    ("One, two, three,", ["four", "purple"]),
    ("It was late. " * 12 + "So she went to", ["bed", "the moon, twice"]),
]


@pytest.mark.parametrize("name", ["tiny", "smol"])
def test_log_likelihoods_equal_those_of_the_hf_backend(name, request, checkpoints, tmp_path):
    server = request.getfixturevalue(name)
    path = SMOLLM2 if name == "smol" else str(checkpoints("qwen3_moe"))
    rows = [json.dumps({"text": text, "choices": choices}) for text, choices in QUESTIONS]
    (tmp_path / "rows.jsonl").write_text("\n".join(rows))
    task = {
        "task": "endings",
        "dataset_path": "json",
        "dataset_kwargs": {"data_files": str(tmp_path / "rows.jsonl"), "cache_dir": str(tmp_path)},
        "test_split": "train",
        "output_type": "multiple_choice",
        "doc_to_text": "text",
        "doc_to_choice": "choices",
        "doc_to_target": 0,
        "metric_list": [{"metric": "acc"}],
    }

    def scores(backend, **arguments):
        results = lm_eval.simple_evaluate(
            backend,
            arguments,
            tasks=[task],
            batch_size=4,
            device="cpu",
            bootstrap_iters=0,
            task_manager=TaskManager(include_defaults=False),
        )
        return [
            tuple(pair) for row in results["samples"]["endings"] for pair in row["filtered_resps"]
        ]

    url = f"http://127.0.0.1:{server.port}/v1/completions"
    ours = scores("local-completions", model=server.model, base_url=url, tokenizer=path)
    theirs = scores("hf", pretrained=path, dtype="float32")
    assert len(ours) == 9
    assert [score for score, _ in ours] == pytest.approx([score for score, _ in theirs], abs=1e-3)
    assert [greedy for _, greedy in ours] == [greedy for _, greedy in theirs]
