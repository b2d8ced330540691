"""From a picture's file to the pixels that a tower gets."""

import io

import numpy as np
import pytest
import torch
from PIL import Image

from framework.frontend.images.processing import open_image, prepare
from framework.frontend.images.sources import ImageSource
from framework.protocol import ImageSpan
from tests.support.engine import LocalEngine, plan_for
from tests.support.vision import data_url, file_of, image_processor, picture

SIZES = [(90, 50), (33, 70), (64, 64), (7, 5), (300, 3), (2, 190), (411, 389), (20, 12)]


def spans_of(given, tower, most_tokens=None):
    source = ImageSource(given, "image")
    parts = prepare(source, open_image(source, 2**24, 2**24), tower, most_tokens)
    return [part for part in parts if isinstance(part, ImageSpan)]


def array_of(span):
    return np.frombuffer(span.pixels, np.uint8).reshape(span.height, span.width, 3).copy()


def their_patches(family, image, layer):
    """[patches, 3, patch, patch], in our order."""
    out = image_processor(family)([image], return_tensors="pt")
    values = out["pixel_values"]
    if family == "qwen3_vl":
        return values.view(-1, 3, 2, 4, 4)[:, :, 0]
    if family == "idefics3":
        grids = values[0].unfold(2, 4, 4).unfold(3, 4, 4).permute(0, 2, 3, 1, 4, 5)
        return torch.cat([layer.by_token(grid) for grid in grids])
    columns, rows = (out["image_position_ids"][0].amax(0) + 1).tolist()
    grid = values[0, : rows * columns].view(rows, columns, 4, 4, 3)
    return layer.by_token(grid).permute(0, 3, 1, 2)


@pytest.mark.parametrize("family", ["qwen3_vl", "idefics3", "gemma4"])
def test_pixels_equal_those_of_transformers_processors(towers, family):
    model = LocalEngine(plan_for(towers(family))).runner.model
    for size in SIZES:
        spans = spans_of(data_url(image := picture(*size)), model.architecture.tower)
        ours = torch.cat([model.tower.patches(torch.from_numpy(array_of(s))) for s in spans])
        theirs = their_patches(family, image, model.tower)
        torch.testing.assert_close(ours, theirs, atol=1e-6, rtol=0, msg=str(size))


@pytest.mark.parametrize("family", ["qwen3_vl", "idefics3", "gemma4"])
def test_a_picture_is_shrunk_to_max_image_tokens(towers, family):
    tower = plan_for(towers(family)).checkpoint.architecture().tower
    for size in SIZES:
        assert 0 < sum(span.length for span in spans_of(picture(*size), tower, 20)) <= 20


@pytest.fixture(scope="module")
def seen(towers):
    """The pixels of a file of 40 x 24, which this tower takes at its own size."""
    tower = plan_for(towers("qwen3_vl")).checkpoint.architecture().tower
    return lambda data: array_of(*spans_of(data, tower)).astype(int)


BASE = picture(40, 24)


@pytest.mark.parametrize(
    ("mode", "form"),
    [
        *(("RGB", form) for form in ("PNG", "JPEG", "WEBP", "GIF")),
        *((mode, "PNG") for mode in ("L", "P", "1")),
        ("CMYK", "JPEG"),
    ],
)
def test_each_format_and_mode_is_read(seen, mode, form):
    data = file_of(BASE.convert(mode), form)
    assert (seen(data) == np.asarray(Image.open(io.BytesIO(data)).convert("RGB"))).all()


def test_exif_rotation_is_applied(seen):
    exif = Image.Exif()
    exif[0x0112] = 6  # to be turned clockwise
    assert (seen(file_of(BASE, exif=exif)) == np.rot90(np.asarray(BASE), -1)).all()


def test_what_is_transparent_becomes_white(seen, monkeypatch):
    monkeypatch.setattr("framework.frontend.images.processing.STRIP_PIXELS", 200)
    alpha = np.zeros((24, 40, 1), np.uint8)
    alpha[:8], alpha[8:16] = 255, 51
    image = Image.fromarray(np.dstack((np.asarray(BASE), alpha)))
    expected = np.asarray(BASE) * (alpha / 255) + 255 - alpha
    assert abs(seen(file_of(image)) - expected).max() < 1
    assert (seen(file_of(Image.new("P", (40, 24)), "GIF", transparency=0)) == 255).all()


def test_16_bits_are_scaled_and_an_animation_gives_its_first_frame(seen):
    grey = np.asarray(BASE)[..., :1]
    assert (seen(file_of(Image.fromarray(grey[..., 0] * np.uint16(257)))) == grey).all()
    frames = {"save_all": True, "append_images": [picture(40, 24, seed=1)], "lossless": True}
    assert (seen(file_of(BASE, "WEBP", **frames)) == np.asarray(BASE)).all()
