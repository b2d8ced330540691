"""Both backends against attention written out plainly, over scattered pages among NaN."""

from dataclasses import replace
from unittest.mock import patch

import numpy as np
import pytest
import torch
from hypothesis import assume, given, settings
from hypothesis import strategies as st

from partita_kernels.activation_quant.reference import dequantize, quantize
from partita_kernels.attention import invariant, paged, reference, tiling
from partita_kernels.attention.interface import AttentionShape, Sequences, SoftmaxParams, StepShape
from partita_kernels.attention.items import WHOLE
from partita_kernels.gpu import STAND_INS
from partita_kernels.rope import fused as rope
from partita_kernels.rope import reference as rope_reference
from tests.support.tensors import TOLERANCES, assert_close, assert_no_worse

# (start, count, leading tokens shared with the sequence before)
DECODES = [(0, 1, 0), (63, 1, 0), (64, 1, 0), (330, 1, 0), (300, 1, 256), (257, 1, 256)]
MIXED = [(270, 1, 0), (259, 1, 256), (5, 1, 0), (400, 9, 0), (64, 2, 0), (0, 70, 0), (0, 3, 0)]
PADDING = 3


class Scene:
    def __init__(self, spans, attention_shape, width, first_page=1):
        self.attention_shape, page = attention_shape, attention_shape.page_size
        starts, counts, shared = np.array(spans).T
        firsts, decodes = np.cumsum(counts) - counts, int((counts == 1).sum())
        rows = np.arange(len(spans))[::-1].copy()
        self.sequences = Sequences(rows, starts, counts, firsts, decodes, shared[:decodes])
        self.live = int(counts.sum())
        self.shape = StepShape(self.live + PADDING, decodes < len(spans))
        row_pages = -(-int((starts + counts).max()) // page)
        self.table = (torch.randperm(len(spans) * row_pages) + first_page).view(-1, row_pages).int()
        for index in np.flatnonzero(shared):
            common = shared[index] // page
            self.table[rows[index], :common] = self.table[rows[index - 1], :common]
        pages = first_page + self.table.numel()
        self.cache = torch.empty(
            2, pages, attention_shape.kv_heads, page, width, dtype=attention_shape.dtype
        )
        self.cache[:, first_page:] = torch.nan
        self.slots = []
        for row, end in zip(rows, starts + counts, strict=True):
            places = torch.arange(end)
            self.slots.append((self.table[row, places // page].long(), places % page))
            self.cache[:, self.slots[-1][0], :, self.slots[-1][1]] = self.random(
                end, 2, attention_shape.kv_heads, width
            )
        positions = [start + offset for start, count, _ in spans for offset in range(count)]
        self.positions = torch.tensor(positions + [0] * PADDING, dtype=torch.int32)

    def random(self, *shape):
        return torch.randn(shape).to(self.attention_shape.dtype)

    def padded(self, x):
        return torch.cat((x, torch.full((PADDING, *x.shape[1:]), torch.nan, dtype=x.dtype)))

    def work(self, module):
        backend = module.Backend(self.attention_shape)
        words = np.full(backend.words(self.shape), 12345, np.int32)
        backend.plan(self.shape, self.sequences, words)
        return backend.bind(self.shape, torch.tensor(words), self.positions, self.table)

    def history(self, index):
        """[tokens, 2, kv_heads, width]"""
        return self.cache[:, self.slots[index][0], :, self.slots[index][1]]

    def expected(self, queries, expand, softmax):
        results = []
        for index, (first, count) in enumerate(zip(*self.sequences[3:1:-1], strict=True)):
            keys, values = expand(self.history(index).float())
            scores = torch.einsum("qhd,khd->hqk", queries[first : first + count].float(), keys)
            scores *= softmax.scale
            if softmax.soft_cap:
                scores = softmax.soft_cap * torch.tanh(scores / softmax.soft_cap)
            distance = self.positions[first : first + count, None] - torch.arange(len(keys))
            hidden = (distance < 0) | (distance >= (softmax.window or len(keys)))
            if softmax.chunked:
                chunks = torch.arange(len(keys)) // softmax.window
                hidden |= chunks[distance[:, :1]] != chunks
            scores = scores.masked_fill(hidden, -torch.inf)
            weights = scores.softmax(-1)
            if softmax.sinks is not None:
                weights *= (scores.logsumexp(-1) - softmax.sinks[:, None]).sigmoid()[..., None]
            results.append(torch.einsum("hqk,khd->qhd", weights, values))
        return torch.cat(results)


def geometry_of(dtype, heads, kv_heads, head_dim, page_size, latent=False, max_sequences=8):
    sizes = {"heads": heads, "kv_heads": kv_heads, "head_dim": head_dim, "page_size": page_size}
    return AttentionShape(**sizes, latent=latent, max_sequences=max_sequences, dtype=dtype)


def check_grouped(scene, module, softmax, encoding="plain"):
    attention_shape = scene.attention_shape
    queries = scene.random(scene.live, attention_shape.heads, attention_shape.head_dim)
    group, dim = attention_shape.heads // attention_shape.kv_heads, attention_shape.head_dim

    def halves(planes):  # a wider line holds a key and then its narrow value
        return planes if planes.shape[-1] == dim else (planes[0, ..., :dim], planes[0, ..., dim:])

    def expand(history):
        return halves(history.repeat_interleave(group, 2).transpose(0, 1))

    caches = halves(scene.cache)
    found = scene.work(module).attend(scene.padded(queries), *caches, softmax, encoding)
    expected = scene.expected(queries, expand, softmax)
    expected, tolerance = expected.flatten(1), TOLERANCES[attention_shape.dtype]
    if encoding == "plain":
        return assert_close(found.plain[: scene.live], expected, tolerance)
    codes, scales = found.codes[: scene.live], found.scales[: scene.live]
    rival = quantize(expected, encoding)
    assert_close(scales, rival.scales, tolerance)
    assert_no_worse(dequantize(codes, scales), dequantize(*rival[1:]), expected, tolerance)


@pytest.mark.parametrize("module", [paged, invariant, reference])
@pytest.mark.parametrize("spans", [DECODES, MIXED], ids=["decodes", "mixed"])
@pytest.mark.parametrize(
    ("heads", "kv_heads", "page_size", "softmax"),
    [
        (8, 2, 64, SoftmaxParams(0.2)),
        (7, 1, 16, SoftmaxParams(0.2)),
        (16, 2, 64, SoftmaxParams(0.2)),
        (2, 2, 128, SoftmaxParams(0.3, window=70, soft_cap=2.0)),
    ],
)
def test_grouped_query(device, dtype, module, spans, heads, kv_heads, page_size, softmax):
    dim = 128 if device.type == "cuda" else 32
    check_grouped(
        Scene(spans, geometry_of(dtype, heads, kv_heads, dim, page_size), dim), module, softmax
    )


def sink_logits(heads):
    """From next to nothing up to most of the softmax, so that counting one twice shows."""
    return torch.linspace(-2, 8, heads)


@pytest.mark.parametrize(
    ("module", "spans", "window", "chunked"),
    [
        (paged, DECODES, None, False),
        (paged, DECODES, 150, False),
        (paged, MIXED, 20, False),
        (paged, MIXED, 150, True),
        (invariant, MIXED, 150, True),
        (reference, MIXED, 150, True),
        (reference, DECODES, 20, False),
    ],
)
def test_sinks_windows_chunks_and_narrow_values(device, dtype, module, spans, window, chunked):
    scene = Scene(spans, replace(geometry_of(dtype, 6, 2, 24, 64), window=window), 24 + 16)
    check_grouped(scene, module, SoftmaxParams(0.2, window, None, chunked, sink_logits(6)))


def test_a_window_whose_start_the_host_overestimates(device, dtype):
    attention_shape = replace(geometry_of(dtype, 4, 2, 32, 64), loose=True, window=140)
    scene = Scene([(330, 1, 0), (331, 1, 320), (200, 1, 0)], attention_shape, 32)
    scene.sequences.starts[:] += 9
    check_grouped(scene, paged, SoftmaxParams(0.2, 140, sinks=sink_logits(4)))


def test_no_work_item_lies_behind_a_window():
    starts, counts, order = np.array([9000, 9000]), np.array([1, 200]), np.arange(2)
    attention_shape = replace(geometry_of(torch.bfloat16, 8, 2, 128, 64), window=1000)
    backend, shape = paged.Backend(attention_shape), StepShape(201, mixed=True)
    words = np.zeros(backend.words(shape), np.int32)
    backend.plan(shape, Sequences(order, starts, counts, order, 1), words)
    lists = backend._layout(shape).lists(words)
    for items in (lists.narrow, lists.wide):
        begins = items[items[:, 1] > 0, 3]
        assert begins.min() == 8000 and len(set(begins)) > 2


@pytest.mark.parametrize(
    ("module", "dim"),
    [(paged, 8), (paged, 42), (paged, 80), (invariant, 96), (paged, 300), (paged, 512)],
)
def test_heads_of_any_size(device, dtype, module, dim):
    check_grouped(
        Scene(MIXED, geometry_of(dtype, 4, 2, dim, 64), dim), module, SoftmaxParams(dim**-0.5)
    )


@pytest.mark.parametrize("sm", [80, 89, 100])
def test_the_tiles_of_other_gpus(device, dtype, monkeypatch, sm):
    monkeypatch.setattr(tiling, "current_gpu", lambda: STAND_INS[sm])
    check_grouped(Scene(MIXED, geometry_of(dtype, 8, 1, 256, 64), 256), paged, SoftmaxParams(0.06))
    check_latent(dtype, paged, MIXED, 4, 64, (512, 128, 64))


@pytest.mark.parametrize("module", [paged, reference])
@pytest.mark.parametrize("spans", [DECODES, MIXED], ids=["decodes", "mixed"])
def test_heads_become_the_next_gemms_codes(device, dtype, module, spans):
    scene = Scene(spans, geometry_of(dtype, 8, 2, 128, 64), 128)
    check_grouped(scene, module, SoftmaxParams(0.2), "fp8_group")


def test_one_decode_in_many_parts(device, dtype):
    scene = Scene([(8400, 1, 0)], geometry_of(dtype, 4, 1, 32, 64), 32)
    check_grouped(scene, paged, SoftmaxParams(0.3))


@pytest.mark.gpu
@pytest.mark.parametrize(
    ("dtype", "sizes", "encoding"),
    [
        (torch.bfloat16, (8, 2, 128, 64), "plain"),
        (torch.bfloat16, (8, 2, 128, 64), "fp8_group"),
        (torch.bfloat16, (7, 1, 128, 128), "plain"),
        (torch.bfloat16, (9, 3, 64, 64), "plain"),
        (torch.float16, (2, 2, 128, 64), "plain"),
    ],
)
@pytest.mark.parametrize("scale", [0.15, 1.5], ids=["flat", "peaked"])
def test_long_prefills_beside_decodes(dtype, sizes, encoding, scale):
    spans = [(270, 1, 0), (3000, 301, 0), (70, 2, 0), (0, 4100, 0), (0, 64, 0), (0, 3, 0)]
    torch.manual_seed(0)
    with torch.device("cuda"):
        scene = Scene(spans, geometry_of(dtype, *sizes), sizes[2])
        check_grouped(scene, paged, SoftmaxParams(scale), encoding)


@pytest.mark.gpu
@pytest.mark.parametrize(
    ("sizes", "width", "window", "has_sinks"),
    [
        ((16, 2, 64), 64, None, True),
        ((16, 2, 64), 64, 128, True),
        ((7, 1, 128), 128, 700, False),
        ((8, 1, 192), 320, 129, True),
        ((8, 1, 512), 512, None, False),
    ],
)
def test_long_prefills_with_sinks_windows_and_wide_heads(sizes, width, window, has_sinks):
    spans = [(270, 1, 0), (3000, 301, 0), (70, 2, 0), (0, 2100, 0), (0, 3, 0)]
    torch.manual_seed(0)
    with torch.device("cuda"):
        scene = Scene(spans, replace(geometry_of(torch.bfloat16, *sizes, 64), window=window), width)
        sinks = sink_logits(sizes[0]) if has_sinks else None
        check_grouped(scene, paged, SoftmaxParams(1.5 * sizes[2] ** -0.5, window, sinks=sinks))


def with_fp8_cache(spans, attention_shape):
    scene = Scene(spans, replace(attention_shape, fp8=True), attention_shape.head_dim)
    scene.cache = scene.cache.to(torch.float8_e4m3fn)
    return scene


@pytest.mark.parametrize("spans", [DECODES, MIXED], ids=["decodes", "mixed"])
@pytest.mark.parametrize("sizes", [(8, 2, 64, 64), (7, 1, 96, 16)])
def test_an_fp8_cache(device, dtype, spans, sizes):
    check_grouped(with_fp8_cache(spans, geometry_of(dtype, *sizes)), paged, SoftmaxParams(0.2))


@pytest.mark.gpu
@pytest.mark.parametrize("sizes", [(8, 2, 128, 64), (9, 3, 64, 128), (6, 1, 256, 64)])
@pytest.mark.parametrize("spans", [[(270, 1, 0), (3000, 301, 0), (0, 1100, 0)], [(0, 70, 0)] * 8])
def test_long_prefills_over_an_fp8_cache(sizes, spans):
    torch.manual_seed(0)
    with torch.device("cuda"):
        scene = with_fp8_cache(spans, geometry_of(torch.bfloat16, *sizes))
        check_grouped(scene, paged, SoftmaxParams(0.3))


@pytest.mark.gpu
def test_decodes_alone_in_the_shape_of_a_peers_long_prefill():
    with torch.device("cuda"):
        scene = Scene(DECODES, geometry_of(torch.bfloat16, 8, 2, 128, 64), 128)
        scene.shape = StepShape(2048, mixed=True)
        check_grouped(scene, paged, SoftmaxParams(0.15))


@pytest.mark.parametrize("module", [paged, invariant, reference])
def test_decodes_whose_positions_the_host_overestimates(device, dtype, module):
    attention_shape = replace(geometry_of(dtype, 8, 2, 32, 64), loose=True)
    scene = Scene([(330, 1, 0), (60, 1, 0), (190, 1, 0), (0, 1, 0)], attention_shape, 32)
    scene.sequences.starts[:] += [9, 8, 2, 1]
    check_grouped(scene, module, SoftmaxParams(0.2))


@pytest.mark.parametrize("module", [paged, invariant, reference])
@pytest.mark.parametrize("spans", [DECODES, MIXED], ids=["decodes", "mixed"])
@pytest.mark.parametrize(
    ("heads", "page_size"), [(4, 64), (16, 16), pytest.param(128, 64, marks=pytest.mark.gpu)]
)
def test_latent(device, dtype, module, spans, heads, page_size):
    if heads > 16 and device.type == "cpu":
        pytest.skip("too slow to interpret")
    widths = (512, 128, 64) if device.type == "cuda" else (64, 32, 16)
    check_latent(dtype, module, spans, heads, page_size, widths)


@pytest.mark.gpu
@pytest.mark.parametrize(
    ("dtype", "heads", "page_size", "widths"),
    [
        (torch.bfloat16, 16, 64, (512, 128, 64)),
        (torch.bfloat16, 5, 16, (256, 64, 64)),
        (torch.float16, 40, 128, (512, 128, 64)),
        (torch.bfloat16, 72, 64, (512, 128, 64)),
    ],
)
def test_more_latent_work_than_programs(dtype, heads, page_size, widths):
    alone = [(17 * index, 1, 0) for index in range(90)]
    sharing = [(1300 + 7 * index, 1, 1280 * (index % 7 > 0)) for index in range(70)]
    torch.manual_seed(0)
    with torch.device("cuda"):
        check_latent(dtype, paged, alone + sharing, heads, page_size, widths)
        check_latent(dtype, paged, [*sharing, (2001, 131, 0)], heads, page_size, widths)


@pytest.mark.parametrize("module", [paged, invariant])
def test_latent_heads_of_any_size(device, dtype, module):
    check_latent(dtype, module, MIXED, 3, 64, (72, 20, 6))


@pytest.mark.parametrize("room", [0, 150, 1000], ids=["none", "some", "all"])
def test_a_long_chunk_expands_the_cached_latents_that_there_is_room_for(device, dtype, room):
    spans = [(70, 1, 0), (90, 9, 0), (130, 257, 0), (75, 260, 0), (0, 3, 0)]
    heads, widths = (32, (512, 128, 64)) if device.type == "cuda" else (2, (32, 16, 16))
    check_latent(dtype, paged, spans, heads, 16, widths, max_len=room)


def test_heads_are_expanded_in_groups(device, dtype):
    check_latent(dtype, paged, [(20, 1, 0), (33, 5, 0), (0, 7, 0)], 18, 16, (32, 16, 16))


def check_latent(dtype, module, spans, heads, page_size, widths, max_len=0):
    latent, plain, rotated = widths
    attention_shape = geometry_of(dtype, heads, 1, latent, page_size, True, max(8, len(spans)))
    attention_shape = replace(attention_shape, plain_dim=plain, rope_dim=rotated, value_dim=plain)
    scene = Scene(spans, replace(attention_shape, max_len=max_len), latent + rotated)
    queries = scene.random(scene.live, heads, plain + rotated)
    up = scene.random(heads, 2 * plain, latent) * latent**-0.5
    entries = torch.cat([scene.history(i)[start:, 0, 0] for i, (start, _, _) in enumerate(spans)])

    def expand(history):
        content, key = history[:, 0, 0].split([latent, rotated], dim=1)
        keys, values = torch.einsum("kl,hdl->khd", content, up.float()).chunk(2, dim=-1)
        return torch.cat((keys, key[:, None].expand(-1, heads, -1)), dim=-1), values

    softmax, padded = SoftmaxParams(1.5 * (plain + rotated) ** -0.5), scene.padded(queries)
    parts = (padded[..., :plain], padded[..., plain:].contiguous(), scene.padded(entries))
    found = scene.work(module).attend_latent(*parts, scene.cache[0], up, softmax)
    assert_close(found[: scene.live], scene.expected(queries, expand, softmax), TOLERANCES[dtype])


@pytest.mark.gpu
@pytest.mark.parametrize(("module", "writer"), [(paged, rope), (reference, rope_reference)])
def test_f25_slots_past_32_bits(module, writer):
    with torch.device("cuda"):
        scene = Scene(MIXED, geometry_of(torch.bfloat16, 16, 8, 128, 64), 128, 2_100_000 // 64)
        page, offset = (part[:1] for part in scene.slots[0])
        qkv, unturned = scene.random(1, 32 * 128), torch.eye(2)[:1, :, None].repeat(1, 1, 64)
        writer.rope_and_store(qkv, unturned, page * 64 + offset, *scene.cache, None, 0.0, False)
        assert torch.equal(scene.history(0)[0].flatten(), qkv[0, 16 * 128 :])
        check_grouped(scene, module, SoftmaxParams(0.1))


@settings(max_examples=200, derandomize=True, deadline=None)
@given(
    st.lists(st.tuples(st.integers(0, 5000), st.integers(0, 5000)), max_size=40),
    st.lists(st.tuples(st.integers(0, 9000), st.integers(2, 300)), max_size=4),
    st.sampled_from([(16, 8, False), (7, 1, False), (32, 4, False), (16, 1, True), (128, 1, True)]),
    st.booleans(),
)
def test_work_items_cover_each_key_once_within_their_room(decodes, prefills, heads, pipelined):
    prefills = sorted(prefills, key=lambda span: span[0] == 0)
    assume(decodes or prefills)
    starts, counts = np.array([(start, 1) for start, _ in decodes] + prefills).T
    shared = [
        min(s, *starts[i - 1 : i + 1]) // 16 * 16 if i else 0 for i, (_, s) in enumerate(decodes)
    ]
    rows, firsts = np.arange(len(starts)), np.cumsum(counts) - counts
    sequences = Sequences(rows, starts, counts, firsts, len(decodes), np.array(shared, int))
    attention_shape = geometry_of(
        torch.bfloat16, *heads[:2], 128, 16, heads[2], max_sequences=len(rows)
    )
    backend, shape = paged.Backend(attention_shape), StepShape(int(counts.sum()), bool(prefills))
    with patch.object(tiling, "_pipelines_latents", lambda _: pipelined):
        words = np.full(backend.words(shape), 12345, np.int32)
    backend.plan(shape, sequences, words)
    layout = backend._layout(shape)
    lists = layout.lists(words)
    assert lists.first_parts[-1] <= layout.parts
    items = np.concatenate((lists.narrow, lists.wide[: lists.wide_used[0]]))
    for row, token in [*enumerate(firsts), *enumerate(firsts + counts - 1)]:
        mine = items[(items[:, 0] <= token) & (token < items[:, 0] + items[:, 1])]
        mine = mine[np.argsort(mine[:, 3])]
        assert [0, *mine[:, 4]][:-1] == [*mine[:, 3]] and not (mine[:, 3] % 64).any()
        end, position = max(mine[:, 4], default=0), starts[row] + token - firsts[row]
        assert end == starts[row] if heads[2] and counts[row] > 1 else end > position
        count = np.diff(lists.first_parts[token : token + 2]).sum()
        assert sorted(mine[:, 5]) == (list(range(count)) or [WHOLE] * min(1, len(mine)))
        assert all(
            end <= min(shared[own + 1 : row + 1], default=end) for *_, own, _, end, _ in mine
        )


@pytest.mark.parametrize(("decodes", "keys"), [(8, 30_000), (5, 9000), (33, 1100), (48, 3072)])
def test_programs_that_fill_an_sm_get_one_long_piece_each(monkeypatch, decodes, keys):
    monkeypatch.setattr(tiling, "_pipelines_latents", lambda _: True)
    backend = paged.Backend(geometry_of(torch.bfloat16, 16, 1, 512, 64, True, decodes))
    shape, order = StepShape(decodes, mixed=False), np.arange(decodes)
    words = np.zeros(backend.words(shape), np.int32)
    backend.plan(shape, Sequences(order, 0 * order + keys, 0 * order + 1, order, decodes), words)
    assert 66 < backend._layout(shape).lists(words).narrow[:, 1].sum() <= 132
