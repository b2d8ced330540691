"""Without graphs a step keeps its own size, and its work list must still fit the buffer."""

import pytest
import torch

from framework.runner.graphs import Buckets
from partita_kernels.attention import tiling
from partita_kernels.attention.interface import AttentionShape, StepShape
from partita_kernels.attention.paged import Backend


@pytest.mark.parametrize(("sequences", "tokens"), [(4, 7), (4, 64), (9, 300), (70, 2100)])
@pytest.mark.parametrize(
    ("heads", "kv_heads", "head_dim", "latent"),
    [
        (16, 1, 512, True),
        (128, 1, 512, True),
        (32, 8, 128, False),
        (32, 4, 64, False),
        (8, 8, 256, False),
    ],
)
@pytest.mark.parametrize("pipelined", [False, True])
def test_no_step_needs_more_room_than_was_made(
    monkeypatch, sequences, tokens, heads, kv_heads, head_dim, latent, pipelined
):
    monkeypatch.setattr(tiling, "_pipelines_latents", lambda _: pipelined)
    backend = Backend(
        AttentionShape(
            heads=heads,
            kv_heads=kv_heads,
            head_dim=head_dim,
            latent=latent,
            page_size=64,
            max_sequences=sequences,
            dtype=torch.bfloat16,
        )
    )
    room = max(map(backend.words, Buckets(sequences, tokens, padded=False).roomiest()))
    every = [StepShape(size, False) for size in range(1, sequences + 1)]
    every += [StepShape(size, True) for size in range(1, tokens + 1)]
    assert max(map(backend.words, every)) <= room
