"""Decoding and resizing, most of which Pillow does without the GIL."""

import hashlib
import io
import warnings
from collections.abc import Iterator
from contextlib import contextmanager

import numpy as np
from PIL import Image, ImageOps, UnidentifiedImageError

from framework.arithmetic import cdiv
from framework.frontend.errors import RequestError, shown
from framework.frontend.images.sources import ImageSource, ProcessedImage, inline_bytes
from framework.protocol import ImageSpan
from framework.spec.tower import Tile, Tiling, Tower

FORMATS = ("JPEG", "PNG", "WEBP", "GIF")  # Pillow's other readers are never tried
STRIP_PIXELS = 2**20

warnings.filterwarnings("ignore", category=Image.DecompressionBombWarning)  # we have a limit


def open_image(source: ImageSource, most_bytes: int, most_pixels: int) -> Image.Image:
    """Open an image, reading only its header."""
    image, limit = source.value, f"{most_pixels} (server.limits.image_pixels)"
    if not isinstance(image, Image.Image):
        data = inline_bytes(source, most_bytes)
        with _blaming(source):
            try:
                image = Image.open(io.BytesIO(data), formats=FORMATS)
            except Image.DecompressionBombError:
                raise source.refusal(
                    f"has more pixels than {limit}, or than Pillow takes"
                ) from None
    if not 0 < image.width * image.height <= most_pixels:
        raise source.refusal(f"is {image.width} x {image.height} pixels; it may have 1 to {limit}")
    opened: Image.Image = image
    return opened


def tiling_of(
    source: ImageSource, image: Image.Image, tower: Tower, most_tokens: int | None
) -> Tiling:
    try:
        return tower.tiling(image.height, image.width, most_tokens)
    except ValueError as error:
        raise source.refusal(f"is {image.width} x {image.height} pixels: {error}") from None


def prepare(
    source: ImageSource, opened: Image.Image, tower: Tower, most_tokens: int | None
) -> ProcessedImage:
    with _blaming(source):
        own = opened.copy() if opened is source.value else opened
        ImageOps.exif_transpose(own, in_place=True)
        image = _in_rgb(own)
    tiling, resample = tiling_of(source, image, tower, most_tokens), tower.pixels.resample
    for height, width in tiling.sizes:
        image = image.resize((width, height), resample)
    parts = [p if isinstance(p, str) else _span(image, p, tower) for p in tiling.parts]
    own.close()  # or a call would hold all its images at their full size
    return parts


def _in_rgb(image: Image.Image) -> Image.Image:
    """Strip by strip, since some conversions hold the GIL."""
    if image.mode == "RGB" and not image.has_transparency_data:
        return image
    (width, height), converted = image.size, Image.new("RGB", image.size, None)
    rows = cdiv(STRIP_PIXELS, width)
    for top in range(0, height, rows):
        strip = image.crop((0, top, width, min(top + rows, height)))
        converted.paste(_strip_in_rgb(strip), (0, top))
    return converted


def _strip_in_rgb(image: Image.Image) -> Image.Image:
    """What is transparent becomes white."""
    if image.mode.startswith("I"):  # 16 bits, which `convert` would clip
        image = Image.fromarray((np.asarray(image) >> 8).clip(0, 255).astype(np.uint8))
    if image.has_transparency_data:
        image = Image.alpha_composite(Image.new("RGBA", image.size, "white"), image.convert("RGBA"))
    return image.convert("RGB")


def _span(image: Image.Image, tile: Tile, tower: Tower) -> ImageSpan:
    if tile.corner is None:
        image = image.resize((tile.width, tile.height), tower.pixels.resample)
    else:
        top, left = tile.corner
        image = image.crop((left, top, left + tile.width, top + tile.height))
    digest = hashlib.sha256(f"{tile.height} {tile.width} ".encode())
    digest.update(pixels := image.tobytes())
    return ImageSpan(0, tower.tokens(tile), tile.height, tile.width, digest.digest(), pixels)


@contextmanager
def _blaming(source: ImageSource) -> Iterator[None]:
    try:
        yield
    except UnidentifiedImageError:
        raise source.refusal("is not a JPEG, PNG, WebP or GIF image") from None
    except Exception as error:  # a damaged file can raise nearly anything
        if isinstance(error, RequestError):
            raise
        raise source.refusal(f"is a damaged image: {shown(str(error))}") from None
