"""Counting each expert's tokens, and placing the experts by the counts."""

import base64
import json
from collections import Counter

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st

from framework.arithmetic import cdiv
from framework.errors import ConfigError
from framework.planner.placement import balanced, imbalance, in_order, with_fewest_moves
from tests.parallel.serving import assert_same, generate
from tests.parallel.threads import on_every_rank
from tests.support.engine import plan_for, random_prompts, reference_logprobs, reference_model
from tests.support.server import Server, assert_refused, wait_for

EXPERTS, LAYERS = 16, 2
PROMPTS = random_prompts(40, 7, 90, 1)


def hot(*experts):
    return [[1000 if expert in experts else 1 for expert in range(EXPERTS)]] * LAYERS


def assert_copied(placement, *experts):
    """Every expert is somewhere, and these are on both ranks."""
    for first, second in placement:
        assert {*first, *second} == set(range(EXPERTS))
        assert set(first) & set(second) == set(experts)


@given(st.lists(st.integers(0, 10**6), min_size=8, max_size=40), st.integers(1, 8), st.data())
def test_a_placement_fills_every_slot_and_loses_no_expert(counts, ranks, data):
    slots = data.draw(st.integers(cdiv(len(counts), ranks), len(counts)))
    old, new = in_order(len(counts), ranks, slots), balanced(counts, ranks, slots)
    assert [len(rank) for rank in new] == [slots] * ranks
    assert {expert for rank in new for expert in rank} == set(range(len(counts)))
    for before, wanted in zip(old, new, strict=True):
        after = with_fewest_moves(before, wanted)
        assert sorted(after) == sorted(wanted)
        kept = sum(a == b for a, b in zip(before, after, strict=True))
        assert kept == (Counter(before) & Counter(wanted)).total()


def test_copies_even_out_what_moving_alone_cannot():
    counts = [700, 100, 50, 50, 40, 30, 20, 10]
    placements = in_order(8, 2, 4), balanced(counts, 2, 4), balanced(counts, 2, 5)
    as_stored, moved, copied = (imbalance([counts], [placement]) for placement in placements)
    assert (as_stored, moved) == (900 / 500, 760 / 500) and copied < 1.05


@pytest.mark.parametrize("dispatcher", ["standard", "all_to_all", "low_latency"])
def test_copies_share_an_experts_tokens(v3, dispatcher):
    """With every expert on both ranks, each rank computes half of the choices."""

    def choices_computed(engine):
        parallel, seen = engine.runner.model.moe_layers[0].parallel, []
        own = parallel.own

        class Watched:
            def __getattr__(self, name):
                return getattr(own, name)

            def __call__(self, x, slots, *rest, **options):
                seen.append(int((slots >= 0).sum()))
                return own(x, slots, *rest, **options)

        parallel.own = Watched()
        engine.complete(random_prompts(48), 1)
        return sum(seen)

    overrides = f"parallel.redundant_experts={EXPERTS}", f"parallel.dispatcher={dispatcher}"
    assert on_every_rank(choices_computed, v3, "tp=2", *overrides) == [48 * 3 // 2] * 2


@pytest.mark.parametrize(
    "mode",
    [
        "parallel=expert",
        "parallel=dp_attention",
        pytest.param("parallel=expert parallel.dispatcher=all_to_all dp=2", marks=pytest.mark.slow),
        pytest.param("parallel=expert pp=2", marks=pytest.mark.slow),
    ],
)
def test_experts_are_counted_and_move_without_changing_the_output(v3, tmp_path, mode):
    file = tmp_path / "counts.json"
    file.write_text(json.dumps({"counts": hot(3, 12)}))
    keys = "parallel.redundant_experts=2", f"parallel.expert_counts={file}", "cache=none"
    with Server(f"model.path={v3}", "tp=2", *mode.split(), *keys) as server:
        at_start = server.ready().get("/expert_counts").json
        assert_copied(at_start["placement"], 3, 12)
        assert at_start["counts"] == [[0] * EXPERTS] * LAYERS
        assert_refused(server.post("/rebalance_experts", {}), "counts")
        assert_refused(server.post("/rebalance_experts", {"counts": [[1, 2]]}), "counts")

        before = generate(server, PROMPTS, 8, return_routed_experts=True)
        routes = b"".join(base64.b64decode(experts) for (_, experts), _ in before)
        chosen = np.frombuffer(routes, "<i4").reshape(-1, LAYERS, 3)
        tally = [np.bincount(chosen[:, at].ravel(), minlength=EXPERTS) for at in range(LAYERS)]
        saved = server.get("/expert_counts").json
        assert saved["counts"] == np.stack(tally).tolist()

        reply = server.ok("/rebalance_experts", {})
        assert reply["imbalance_after"] < reply["imbalance_before"] == saved["imbalance"]
        assert server.get("/expert_counts").json["placement"] != saved["placement"]
        assert_same(generate(server, PROMPTS, 8, return_routed_experts=True), before)
        server.ok("/rebalance_experts", saved)  # a saved reply can be posted as it is

        # And in the middle of a reply.
        sampling = {"temperature": 0, "ignore_eos": True, "max_new_tokens": 300}
        body = {"input_ids": PROMPTS[0], "sampling_params": sampling, "return_logprob": True}
        steps, running = server.metrics()["steps_total"], server.send("/generate", body)
        wait_for(lambda: server.metrics()["steps_total"] > steps + 2)
        server.ok("/rebalance_experts", {"counts": hot(0, 9)})
        finished, after = running.finish().json, server.get("/expert_counts").json
    assert_copied(after["placement"], 0, 9)
    assert 0 < sum(after["counts"][0]) < 300 * 3  # counting began again, with tokens still to come
    tokens, scored = finished["output_ids"], finished["meta_info"]["output_token_logprobs"]
    expected = reference_logprobs(reference_model(v3), PROMPTS[0] + tokens[:-1])[-300:]
    assert tokens == expected.argmax(-1).tolist()
    assert [entry[0] for entry in scored] == pytest.approx(expected.amax(-1).tolist(), abs=1e-3)


@pytest.mark.parametrize("encoding", ["utf-8", "utf-8-sig", "utf-16"])
def test_a_counts_file_may_come_from_any_tool(v3, tmp_path, encoding):
    file = tmp_path / "counts.json"
    file.write_text(
        json.dumps({"counts": np.array(hot(1), float).tolist()}, indent=1), encoding, newline="\r\n"
    )
    assert plan_for(v3, "tp=2", f"parallel.expert_counts={file}").parallel.expert_counts == hot(1)


@pytest.mark.parametrize(
    ("text", "expected"),
    [
        (None, "No such file"),
        ("", "name a file saved from /expert_counts"),
        ('{"error": {"message": "no key"}}', "`counts`"),
        ('{"counts": [[1, -1]]}', r"counts\[0\]\[1\]"),
        ('{"counts": [[1, 2]]}', "for another model: its counts must hold 2 lists of 16"),
    ],
)
def test_a_bad_counts_file_is_refused(v3, tmp_path, text, expected):
    file = tmp_path / "counts.json"
    if text is not None:
        file.write_text(text)
    with pytest.raises(ConfigError, match=f"parallel.expert_counts=.*{expected}"):
        plan_for(v3, "tp=2", f"parallel.expert_counts={file}")
