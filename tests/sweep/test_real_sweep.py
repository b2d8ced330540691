import json
import shutil

from tests.support.server import Server


def test_a_cpu_sweep_ends_in_a_recipe_that_serves(partita, checkpoints, write, tmp_path):
    shutil.copytree(checkpoints("granitemoe"), tmp_path / "lr=3e-4, run 2")
    write("text.txt", "The tide comes in twice a day, and the boats float again. " * 4)
    chat = {"messages": [{"role": "user", "content": "Hi"}]}
    write("prompts.jsonl", f'{{"prompt": "One", "ignore_eos": true}}\n{json.dumps(chat)}\n')
    run = partita(
        *("-m", "task=bench", 'model.path="lr=3e-4, run 2"', "device=cpu", "cache_dir=cache"),
        *("quant=none,w8a8_int8", "moe=torch,triton", "hydra.sweep.dir=out", "input=text.txt"),
        *("workload=file", "workload.path=prompts.jsonl", "workload.output_tokens=4"),
        "slo.max_kl=1e-9",  # so the winner does not depend on timing
    )
    assert run.returncode == 0, run.stderr
    [ranking] = json.loads((tmp_path / "out" / "results.json").read_text())["rankings"]
    exact, lossy, *skipped = ranking["trials"]
    assert [len(trial["runs"]) for trial in ranking["trials"]] == [2, 1, 0, 0]
    assert (exact["swept"], exact["rank"]) == (["quant=none", "moe=torch"], 1)
    assert "slo.max_kl" in lossy["reason"] and lossy["runs"][0]["accuracy"]["kl"] > 1e-9
    assert all("moe=triton" in trial["reason"] for trial in skipped)
    first = exact["runs"][0]
    assert first["load"]["failed"] == 0
    assert min(first["start_seconds"], first["host_memory_bytes"], first["kv_tokens"]) > 0
    assert "Speed and accuracy" in (tmp_path / "out" / "report.html").read_text()

    with Server(f"recipe={tmp_path / 'out' / 'best.yaml'}") as server:  # from another folder
        assert server.ready().model == "lr=3e-4, run 2"
        assert server.get("/get_server_info").json["plan"]["quantization"]["name"] == "none"
        assert server.complete("Hi", max_tokens=2, ignore_eos=True)["finish_reason"] == "length"
