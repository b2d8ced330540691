"""DFlash drafts, against transformers' assistant model and its candidate generator."""

import json

import pytest
import torch
import torch.nn.functional as F
from msgspec.structs import replace
from safetensors.torch import load_file, save_file

from framework.errors import ConfigError, PartitaError
from framework.runner.speculation.block_drafter import BlockDrafter
from tests.backends.test_kernel_check import TRITON, loaded
from tests.features.test_speculation import LENGTH, PROMPTS, continued, longest_run, replies, start
from tests.support.checkpoints import BASE, randomize, write_checkpoint
from tests.support.engine import (
    LocalEngine,
    assert_same_as,
    plan_for,
    random_prompts,
    reference_model,
)

BLOCK, MASK, LAYERS, WINDOW = 5, 311, [0, 1], 16


@pytest.fixture(scope="module")
def target(tmp_path_factory):
    return write_checkpoint("qwen3", tmp_path_factory.mktemp("target"), num_hidden_layers=3)


def assistant(**changes):
    from transformers import MuseGlimmerAssistantConfig, MuseGlimmerAssistantModel

    fields = {key: value for key, value in BASE.items() if key != "vocab_size"}
    fields |= {"head_dim": 32, "block_size": BLOCK, "mask_token_id": MASK}
    fields |= {"target_layer_ids": LAYERS, "layer_types": ["full_attention", "sliding_attention"]}
    config = MuseGlimmerAssistantConfig(**fields | changes, attn_implementation="eager")
    return randomize(MuseGlimmerAssistantModel(config), "dflash").eval()


def saved(draft, target, folder):
    draft.save_pretrained(folder)
    return f"model.path={target}", "speculative=dflash", f"speculative.path={folder}"


def as_its_authors_save_it(folder):
    config = json.loads((folder / "config.json").read_text()) | {"model_type": "qwen3"}
    config["dflash_config"] = {
        key: config.pop(key) for key in ("mask_token_id", "target_layer_ids")
    }
    (folder / "config.json").write_text(json.dumps(config))
    tensors = load_file(folder / "model.safetensors")
    tensors["fc.weight"] = tensors.pop("encoder.fc.weight")
    tensors["hidden_norm.weight"] = tensors.pop("encoder.output_norm_enc.weight")
    save_file(tensors, folder / "model.safetensors")


@torch.no_grad()
def context_of(model, ids):
    states = model(ids, output_hidden_states=True).hidden_states
    return torch.cat([states[layer + 1] for layer in LAYERS], dim=-1)


def block_logits(model, draft, context, lasts, **options):
    ids = F.pad(lasts[:, None], (0, BLOCK - 1), value=MASK)
    out = draft(model.get_input_embeddings()(ids), context, **options)
    return model.lm_head(out.last_hidden_state[:, 1:])


@pytest.fixture(scope="module")
def learnt(target, tmp_path_factory):
    """The overrides for a draft that knows the model's replies to `PROMPTS` by heart."""
    model, draft = reference_model(target), assistant(sliding_window=64)
    ids = torch.tensor(continued(model))
    context, optimizer = context_of(model, ids), torch.optim.Adam(draft.parameters(), 3e-3)
    rows, lasts = torch.cartesian_prod(torch.arange(3), torch.arange(20, 20 + LENGTH - BLOCK)).T
    earlier, block = (
        torch.arange(ids.shape[1]).expand(len(rows), -1),
        lasts[:, None] + torch.arange(BLOCK),
    )
    options = {
        "position_ids": torch.cat((earlier, block), dim=1),
        "attention_mask": F.pad(earlier < lasts[:, None], (0, BLOCK), value=True),
    }
    seen = torch.where(options["attention_mask"], 0.0, -torch.inf)[:, None, None]
    options["attention_mask"] = dict.fromkeys(draft.config.layer_types, seen)
    for _ in range(25):
        logits = block_logits(model, draft, context[rows], ids[rows, lasts], **options)
        optimizer.zero_grad()
        loss = F.cross_entropy(logits.mT, ids[rows[:, None], block[:, 1:]])
        loss.backward(inputs=list(draft.parameters()))
        optimizer.step()
    return saved(draft, target, tmp_path_factory.mktemp("draft"))


def test_a_block_is_accepted_and_changes_no_token(target, learnt, where):
    model, engine = reference_model(target), start(*learnt, *where)
    results = engine.complete(PROMPTS, LENGTH)
    assert_same_as(model, PROMPTS, results)
    stats = engine.scheduler.stats()
    assert longest_run(results) == BLOCK and stats.accepted_tokens > 0.7 * stats.drafted_tokens

    # From the prefix cache, past the draft's window, among strangers, chunked and preempted.
    prefix, *tails = random_prompts(270, 1, 9)
    prompts = [*(prefix + tail for tail in tails), *PROMPTS, [5]]
    results = engine.complete(prompts, 12)
    assert_same_as(model, prompts, results)
    assert results[2].first("cached_tokens") == 16 and longest_run(results[2:5]) == BLOCK
    engine.restart_with_room(3, 32)
    assert_same_as(model, PROMPTS, engine.complete(PROMPTS, LENGTH))
    assert engine.scheduler.stats().preemptions > 0


def our_blocks(engine, prompts, monkeypatch):
    """For each pass and request: its tokens so far, and the logits of its mask tokens."""
    drafter, passes = engine.runner.hook(BlockDrafter), []
    original, tables = type(drafter.layer).__call__, engine.runner.buffers.tables

    def recorded(layer, *arguments):
        logits = original(layer, *arguments)
        for first in range(0, int(drafter._live), BLOCK):
            row = int(drafter._rows[first])
            tokens = tables.tokens[row, : drafter.verifier.lasts[row] + 1].tolist()
            passes.append((tokens, logits[first + 1 : first + BLOCK].cpu()))
        return logits

    monkeypatch.setattr(type(drafter.layer), "__call__", recorded)
    engine.complete(prompts, 9)
    assert len(passes) >= 2 * len(prompts)
    return passes


@pytest.mark.parametrize("family", ["muse_glimmer", "qwen3_5_moe_text"])
def test_logits_equal_those_of_transformers_generator(checkpoints, family, tmp_path, monkeypatch):
    """One model norms its embeddings, but not for the draft; the other has recurrent layers."""
    from transformers import GenerationConfig
    from transformers.generation.candidate_generator import DFlashTokenCandidateGenerator

    target = checkpoints(family)
    if family == "muse_glimmer":
        layers = {
            "num_hidden_layers": 3,
            "layer_types": ["sliding_attention", *["full_attention"] * 2],
        }
        target = write_checkpoint(family, tmp_path / "model", **layers)
    model, draft = reference_model(target), assistant(sliding_window=512)
    parts = (draft, model.get_input_embeddings(), model.lm_head, GenerationConfig(max_length=512))
    engine = start(*saved(draft, target, tmp_path))
    for tokens, found in our_blocks(engine, random_prompts(259, 3), monkeypatch):
        ids = torch.tensor([tokens])
        inputs = {"position_ids": torch.arange(len(tokens))[None], "attention_mask": None}
        with torch.no_grad():
            outputs = model(ids[:, :-1], output_hidden_states=True)
            generator = DFlashTokenCandidateGenerator(*parts)
            _, expected = generator.get_candidates(ids, inputs, outputs, False, 0)
        if (
            family == "muse_glimmer"
        ):  # the generator leaves out the gain and cap of the model's head
            expected = 6 * torch.tanh(0.8 * expected / 6)
        torch.testing.assert_close(found, expected[0], atol=1e-3, rtol=0)


@pytest.mark.parametrize("causal", [True, False])
def test_windows_in_both_formats(target, where, tmp_path, monkeypatch, causal):
    model, draft = reference_model(target), assistant(sliding_window=WINDOW)
    overrides = (*saved(draft, target, tmp_path), *where)
    if causal:
        as_its_authors_save_it(tmp_path)
    engine = start(*overrides, "cuda_graphs=false")
    for tokens, found in our_blocks(engine, random_prompts(70, 10), monkeypatch):
        ids, keys = torch.tensor([tokens]), torch.arange(len(tokens) - 1 + BLOCK)
        ends = keys[-BLOCK:, None] if causal else keys[-1:, None]
        seen = torch.where((keys <= ends) & (keys > ends - WINDOW), 0.0, -torch.inf)
        masks = {"full_attention": None, "sliding_attention": seen[None, None]}
        with torch.no_grad():
            context = context_of(model, ids[:, :-1])
            expected = block_logits(model, draft, context, ids[:, -1], attention_mask=masks)
        torch.testing.assert_close(found, expected[0], atol=1e-3, rtol=0)


@pytest.mark.slow
def test_stops_and_grammars_with_two_ranks_and_a_host_tier(learnt):
    more = ("tp=2", "cache=hierarchical", "cache.host_gb=0.01")
    assert replies(learnt, "device=cpu", *more) == replies(learnt[:1], "device=cpu")


@pytest.mark.slow
@pytest.mark.filterwarnings("ignore::RuntimeWarning")
def test_triton_kernels_draft_the_same_blocks(interpreter, target, tmp_path, monkeypatch):
    """With padding, and a prefix long enough for a block to read it together."""
    _, *overrides = saved(assistant(sliding_window=WINDOW), target, tmp_path)
    limits = ("speculative.adaptive=false", "scheduler.max_running=2", "model.max_len=300")
    plan, prompts = plan_for(target, *overrides, *limits), random_prompts(270, 3)
    runner, padded = loaded(replace(plan, **TRITON))
    runner.hook(BlockDrafter).load_weights()
    runner.pool.allocate(plan.cache.pool_pages(plan.cache.pool_tokens))
    expected = our_blocks(LocalEngine(plan), prompts, monkeypatch)
    monkeypatch.undo()
    found = our_blocks(LocalEngine(padded, runner), prompts, monkeypatch)
    torch.testing.assert_close(found, expected, atol=1e-3, rtol=0)


@pytest.mark.parametrize(
    ("changes", "cause"),
    [
        ({"block_size": 4}, "use speculative.tokens=3 or fewer"),
        ({"target_layer_ids": [0, 2]}, "target_layer_ids=.*a list of layers below 2"),
        ({"target_layer_ids": None}, "the draft's config.json has target_layer_ids=None"),
        ({"mask_token_id": 320}, "one of the model's 320 tokens"),
        ({"hidden_size": 64}, "hidden_size=64; it must be 128"),
    ],
)
def test_refusals(target, tmp_path, changes, cause):
    (tmp_path / "config.json").write_text(json.dumps(assistant().config.to_dict() | changes))
    with pytest.raises(ConfigError, match=cause):
        plan_for(target, "speculative=dflash", f"speculative.path={tmp_path}")


def test_a_draft_with_further_parts_is_refused(target, tmp_path):
    draft = assistant()
    draft.confidence_head = torch.nn.Linear(128, 1, bias=False)
    with pytest.raises(PartitaError, match=r"confidence_head\.weight.* has no place"):
        start(*saved(draft, target, tmp_path))
