import pytest
import torch

from partita_kernels.sampling import fused, reference
from partita_kernels.sampling.reference import FAILED, Draws

SETTINGS = [  # temperature, top-k, top-p, min-p
    (0, 0, 1, 0),
    (1, 0, 1, 0),
    (0.7, 3, 1, 0),
    (1, 50, 0.9, 0),
    (1, 3000, 1, 0),
    (1.3, 0, 0.95, 0),
    (1, 0, 1e-9, 0),
    (0.6, 0, 1, 0.05),
    (1, 400, 0.8, 0.01),
]


def draws_for(settings, seed=0):
    generator = torch.Generator().manual_seed(seed)
    counters = torch.randint(-(2**31), 2**31, (len(settings), 3), generator=generator, device="cpu")
    counters = counters.to(torch.get_default_device(), torch.int32)
    return Draws(torch.tensor(settings, dtype=torch.float32), counters)


@pytest.fixture
def vocabulary(device):
    return 151_936 if device.type == "cuda" else 9001


def kept_by_transformers(logits, temperature, top_k, top_p, min_p):
    from transformers.generation import logits_process as warpers

    scores = logits[None].double() / temperature
    if top_k:
        scores = warpers.TopKLogitsWarper(top_k)(None, scores)
    if top_p < 1:
        scores = warpers.TopPLogitsWarper(top_p)(None, scores)
    return warpers.MinPLogitsWarper(min_p)(None, scores)[0].isfinite()


@pytest.mark.parametrize("backend", [fused, reference])
@pytest.mark.parametrize("spread", [0.2, 4.0])
def test_filters_keep_what_transformers_keeps(vocabulary, backend, spread):
    logits = torch.randn(len(SETTINGS), vocabulary) * spread
    logits[:, ::7] = -torch.inf
    cutoffs = backend.find_cutoffs(logits, draws_for(SETTINGS))
    for row, cutoff, settings in list(zip(logits, cutoffs, SETTINGS, strict=True))[1:]:
        expected = kept_by_transformers(row, *settings)
        # A float32 sum over the vocabulary can end top-p one token away, among very many.
        assert ((row >= cutoff) & row.isfinite() != expected).sum() <= expected.sum() // 5000


def test_ties_at_a_cutoff_are_all_kept(vocabulary):
    logits = torch.zeros(2, vocabulary)
    logits[:, 5] = 1
    draws = draws_for([(1, 10, 1, 0), (1, 0, 0.5, 0)])
    assert fused.find_cutoffs(logits, draws).tolist() == [0, 0]
    assert reference.find_cutoffs(logits, draws).tolist() == [0, 0]


@pytest.mark.parametrize("filtered", [False, True])
def test_backends_draw_the_same_tokens(vocabulary, filtered):
    logits, draws = torch.randn(2 * len(SETTINGS), vocabulary) * 2, draws_for(2 * SETTINGS)
    cutoffs = reference.find_cutoffs(logits, draws) if filtered else None
    tokens = fused.draw(logits, draws, cutoffs)
    assert torch.equal(tokens, reference.draw(logits, draws, cutoffs))
    assert tokens[0] == logits[0].argmax()


@pytest.mark.parametrize("backend", [fused, reference])
def test_a_broken_row_fails_alone(vocabulary, backend):
    logits, draws = torch.randn(6, vocabulary), draws_for([(0, 0, 1, 0), *[(1, 5, 0.9, 0)] * 5])
    clean = backend.draw(logits, draws, backend.find_cutoffs(logits, draws))
    logits[0, 4000] = logits[1, 17] = torch.nan
    logits[2, -1], logits[3] = torch.inf, -torch.inf
    tokens = backend.draw(logits, draws, backend.find_cutoffs(logits, draws))
    assert tokens.tolist() == [FAILED] * 4 + clean[4:].tolist()


@pytest.mark.parametrize("varied", ["seed", "position"])
def test_draws_follow_the_distribution(device, varied):
    rows, tokens = 6000, torch.tensor([3, 4, 1000, 1027, 2051, 2100])
    logits = torch.full((rows, 2101), -torch.inf)
    logits[:, tokens] = scores = torch.tensor([0.0, 1.0, -1.0, 0.5, -2.0, 0.3])
    counters = torch.zeros(rows, 3, dtype=torch.int32)
    counters[:, 1 if varied == "seed" else 2] = torch.arange(rows)
    draws = Draws(torch.tensor([(0.8, 0, 1, 0)] * rows), counters)
    sampled = (fused if device.type == "cuda" else reference).draw(logits, draws, None)
    counts, expected = (sampled[:, None] == tokens).sum(0), rows * (scores / 0.8).softmax(0)
    assert counts.sum() == rows
    assert ((counts - expected) ** 2 / expected).sum() < 20.5  # chi-squared, 5 degrees, p = 0.001


def test_skipping_the_blocks_under_a_cutoff_changes_no_token(vocabulary):
    logits, draws = torch.randn(len(SETTINGS), vocabulary) * 2, draws_for(SETTINGS)
    logits[2, 17] = torch.nan
    tokens, cutoffs = fused.Backend().filter_and_draw(logits, draws)
    assert torch.equal(cutoffs, fused.find_cutoffs(logits, draws))
    assert torch.equal(tokens, fused.draw(logits, draws, cutoffs)) and tokens[2] == FAILED
