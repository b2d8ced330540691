"""What every vision tower declares: its weights, and how a picture becomes tokens."""

from abc import ABC, abstractmethod
from collections.abc import Iterable
from dataclasses import dataclass
from typing import ClassVar, NamedTuple, Self

from framework.spec.model_config import ModelConfig
from framework.spec.tensors import Weight

PROCESSOR = "_processor"  # the planner's own key: the settings of the checkpoint's processor
FILTERS, LANCZOS, BICUBIC = range(6), 1, 3  # as Pillow numbers them


class Tile(NamedTuple):
    """Pixels that the tower takes on their own."""

    height: int
    width: int
    corner: tuple[int, int] | None = None  # the top and left of a crop; None: all, resized


class Tiling(NamedTuple):
    sizes: tuple[tuple[int, int], ...]  # heights and widths that the picture takes in turn
    parts: tuple[str | Tile, ...]  # what stands in the prompt for its placeholder

    @property
    def tiles(self) -> list[Tile]:
        return [part for part in self.parts if isinstance(part, Tile)]


@dataclass(frozen=True, kw_only=True)
class Pixels:
    """The tower gets (byte * scale - mean) / std."""

    resample: int
    scale: float
    mean: tuple[float, ...]
    std: tuple[float, ...]

    @classmethod
    def read(cls, processor: ModelConfig, resample: int) -> Self:
        def by_channel(key: str, neutral: float) -> tuple[float, ...]:
            value = processor.get(key, 0.5) if processor.get("do_normalize", True) else neutral
            values = tuple(map(float, value if isinstance(value, list) else [value] * 3))
            if len(values) != 3:
                processor.refuse(key, "three numbers")
            return values

        if not processor.get("do_resize", True):
            processor.refuse("do_resize", "true, since pictures come in any size")
        if (resample := processor.get("resample", resample)) not in FILTERS:
            processor.refuse("resample", "one of Pillow's filters")
        rescales = processor.get("do_rescale", True)
        return cls(
            resample=resample,
            scale=processor.number("rescale_factor", 1 / 255) if rescales else 1.0,
            mean=by_channel("image_mean", 0.0),
            std=by_channel("image_std", 1.0),
        )


@dataclass(frozen=True, kw_only=True)
class Tower(ABC):
    layer: ClassVar[str]  # the dotted name of its torch side
    names: ClassVar[str]  # a regular expression for its tensors
    frame: ClassVar[tuple[str, str]] = ("", "")  # what a chat template puts round the placeholder

    token_id: int  # the placeholder
    patch: int  # pixels a side
    merge: int  # patches a side that make one token
    pixels: Pixels
    # M-RoPE: for each of the decoder's rotary pairs, its axis among time, height and width.
    rope_axes: tuple[int, ...] = ()
    bidirectional: bool = False  # in the decoder's windows, an image's tokens see each other

    @abstractmethod
    def weights(self) -> Iterable[Weight]: ...

    @abstractmethod
    def tiling(self, height: int, width: int, most_tokens: int | None) -> Tiling:
        """It shrinks the picture to `most_tokens`. A ValueError says why it takes no such shape."""

    @property
    @abstractmethod
    def most_tokens(self) -> int:
        """The most tokens of one tile."""

    @property
    @abstractmethod
    def workspace(self) -> int:
        """Values that one patch holds at once."""

    @property
    def least_tokens(self) -> int:
        """The fewest tokens to which a picture can shrink."""
        return 1

    @property
    def deepstack(self) -> int:
        """How many of the decoder's first layers get further features added to their outputs."""
        return 0

    @property
    def token_side(self) -> int:
        """In pixels."""
        return self.patch * self.merge

    def tokens(self, tile: Tile) -> int:
        return tile.height * tile.width // self.token_side**2
