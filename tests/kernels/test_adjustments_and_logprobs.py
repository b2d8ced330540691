import random

import numpy as np
import pytest
import torch

from partita_kernels.adjustments import fused as adjustments
from partita_kernels.adjustments import reference as plain_adjustments
from partita_kernels.adjustments.reference import History
from partita_kernels.logprobs import fused as logprobs
from partita_kernels.logprobs import reference as plain_logprobs
from partita_kernels.logprobs.reference import Sampled

VOCABULARY, ROW_TOKENS = 5003, 4504
NOTHING = {"penalties": (1, 0, 0), "bias": {}, "min_tokens": 0, "stops": (), "banned": ()}


def laid_out(records):
    """The buffer, and where each record starts in it."""
    present = [np.zeros(1, np.int32), *(record for record in records if record is not None)]
    ends = iter(np.cumsum([len(record) for record in present]).tolist())
    starts = [0 if record is None else next(ends) for record in records]
    return torch.tensor(np.concatenate(present)), torch.tensor(starts, dtype=torch.int32)


def test_penalties_biases_and_bans_equal_the_reference(device):
    rng, tokens = random.Random(0), torch.randint(-1, 900, (8, ROW_TOKENS), dtype=torch.int32)
    tokens[5:, 36:40] = torch.tensor([11, 12, 13, 14])
    bias = {token: rng.uniform(-9, 9) for token in rng.sample(range(VOCABULARY), 2100)}
    runs = [(12, 13, 14, 950), (14, 951), (13, 952), *((7, 14, 1000 + n) for n in range(300))]
    asked = [  # a prompt's length, the length so far, and the request
        (2100, 4500, {"penalties": (1.3, -0.4, 0.07), "bias": bias}),
        (50, 700, {"penalties": (1, 0.5, 0)}),
        (30, 30, {"penalties": (0.01, 0, 2), "min_tokens": 1, "stops": (5, VOCABULARY - 1)}),
        (30, 34, {"min_tokens": 4, "stops": (5,), "bias": {5: 1.0}}),
        (30, 40, None),
        (30, 40, {"banned": [*runs, (13, 14, 953)]}),
        (38, 40, {"banned": runs}),
        (40, 40, {"banned": runs}),
    ]
    records, starts = laid_out(
        [
            fields and plain_adjustments.pack(prompt_tokens=prompt, **NOTHING | fields)
            for prompt, _, fields in asked
        ]
    )
    ends = torch.tensor([row * ROW_TOKENS + each[1] for row, each in enumerate(asked)])
    history, logits = History(tokens.view(-1), ends, ROW_TOKENS), torch.randn(8, VOCABULARY) * 3
    logits[2, tokens[2, :2].abs()] = torch.tensor([3e38, torch.nan])
    found = adjustments.adjust(logits.clone(), history, records, starts)
    expected = plain_adjustments.adjust(logits.clone(), history, records, starts)
    torch.testing.assert_close(found, expected, rtol=0, atol=0, equal_nan=True)
    ruled_out = [row.isinf().nonzero()[:, 0].tolist() for row in found]
    assert ruled_out == [[], [], [5, VOCABULARY - 1], [], [], [950, 951, 953], [951], []]


@pytest.mark.parametrize("kernels", [adjustments, plain_adjustments])
def test_a_mask_rules_out_its_zero_bits(device, kernels):
    allowed = np.random.default_rng(0).random((2, VOCABULARY + -VOCABULARY % 32)) < 0.5
    first, last = np.packbits(allowed, axis=1, bitorder="little").view(np.int32)
    logits = torch.randn(3, VOCABULARY)
    found = kernels.mask(logits.clone(), *laid_out([first, None, last]))
    logits[::2] = logits[::2].where(torch.tensor(allowed[:, :VOCABULARY]), -torch.inf)
    assert torch.equal(found, logits)


@pytest.mark.parametrize("kernels", [logprobs, plain_logprobs])
def test_logprobs_of_each_kind(device, kernels):
    raw = torch.randn(5, VOCABULARY) * 3
    raw[0, [4, 9, 3000, VOCABULARY - 1]] = 20  # ties, within a block and between blocks
    adjusted = raw + torch.randn_like(raw)
    cutoffs = adjusted.topk(3).values[:, -1]
    named = list(range(1, VOCABULARY, 4))
    asked = [(6, [], False, 1), None, (0, named, False, 0.5), (7, [0], True, 2), (1, [], False, 1)]
    places, out = torch.arange(5, dtype=torch.int32) * 2000, torch.full((5, 2000), 7.0)
    sampled = Sampled(raw, adjusted, cutoffs, adjusted.argmax(1).int())
    records = laid_out([each and plain_logprobs.pack(*each) for each in asked])
    kernels.score(sampled, *records, places, out.view(-1))

    assert (out[1] == 7).all()
    for row in (0, 2, 3, 4):
        top, ids, processed, temperature = asked[row]
        kept = adjusted[row].where(adjusted[row] >= cutoffs[row], -torch.inf)
        expected = ((kept if processed else raw[row]).double() / temperature).log_softmax(0).float()
        own, top_ids, scores = out[row].split([1, top, 1999 - top])
        assert len(set(top_ids.tolist())) == top and (scores[top + len(ids) :] == 7).all()
        torch.testing.assert_close(own[0], expected[sampled.tokens[row]])
        torch.testing.assert_close(scores[:top], expected.topk(top).values)
        wanted = expected[[*top_ids.long().tolist(), *ids]]
        torch.testing.assert_close(scores[: top + len(ids)], wanted)
