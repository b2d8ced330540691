"""Replaces each placeholder in a prompt with its image's tokens."""

from collections.abc import Sequence

from msgspec import structs

from framework.frontend.errors import RequestError
from framework.frontend.images.sources import ProcessedImage
from framework.frontend.model import ServedModel
from framework.protocol import ImageSpan

Placed = tuple[list[int], tuple[ImageSpan, ...]]


def place(
    ids: list[int],
    images: Sequence[ProcessedImage],
    model: ServedModel,
    field: str,
    real: Sequence[bool] | None = None,
) -> Placed:
    """`real` says of each placeholder whether it stands for an image; None: they all do."""
    assert model.vision
    token = model.vision.tower.token_id
    places = [at for at, each in enumerate(ids) if each == token]
    if real is not None and len(real) == len(places):
        places = [at for at, is_real in zip(places, real, strict=True) if is_real]
    if len(places) != len(images):
        if real is None and (spans := _already_placed(places, images)):
            return ids, spans
        name = model.token_text(token)
        problem = f"has {len(places)} of the placeholder {name} for {len(images)} images"
        raise RequestError(field, problem)
    placed: list[int] = []
    found, done = [], 0
    for at, image in zip(places, images, strict=True):
        placed += ids[done:at]
        for part in _joined(image):
            if isinstance(part, str):
                placed += model.tokenizer_for(field).encode(part, add_special_tokens=False)
            else:
                found.append(structs.replace(part, offset=len(placed)))
                placed += [token] * part.length
        done = at + 1
    return placed + ids[done:], tuple(found)


def _joined(image: ProcessedImage) -> ProcessedImage:
    """Neighbouring texts may share a token."""
    parts: ProcessedImage = []
    for part in image:
        if isinstance(part, str) and parts and isinstance(last := parts[-1], str):
            parts[-1] = last + part
        else:
            parts.append(part)
    return parts


def _already_placed(places: list[int], images: Sequence[ProcessedImage]) -> tuple[ImageSpan, ...]:
    """A trainer sends the ids that its own processor made, with a placeholder for each token."""
    spans = [part for image in images for part in image if isinstance(part, ImageSpan)]
    if len(places) != sum(span.length for span in spans):
        return ()
    found, used = [], 0
    for span in spans:
        if places[used + span.length - 1] - places[used] != span.length - 1:
            return ()
        found.append(structs.replace(span, offset=places[used]))
        used += span.length
    return tuple(found)
