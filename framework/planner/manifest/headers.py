"""Checking the files on disk by their headers alone."""

from collections.abc import Iterable, Sequence
from pathlib import Path

from framework.architecture import Architecture, DraftSpec
from framework.checkpoint import Header, fetch_weights, has_weights, read_header
from framework.planner.companions import module_files
from framework.planner.manifest.model import Manifest
from framework.planner.plan import Checkpoint, Plan

UNREAD = (".bin", ".pt", ".pth", ".gguf")
TORCH_NAMES = {
    "F32": "float32",
    "BF16": "bfloat16",
    "F16": "float16",
    "F8_E4M3": "float8_e4m3fn",
    "F8_E8M0": "float8_e8m0fnu",
    "I8": "int8",
    "U8": "uint8",
    "I32": "int32",
    "I64": "int64",
}


class _Headers(Manifest[Header]):
    def _dtype(self, tensor: Header) -> str:
        return TORCH_NAMES.get(tensor.dtype, tensor.dtype.lower())

    def _pieces(
        self, stack: Header, parts: int, interleaved: bool = False
    ) -> Iterable[Sequence[Header]]:
        experts, rows, *columns = stack.shape
        return [[Header(stack.dtype, (rows // parts, *columns))] * parts] * experts

    def _transposed(self, stack: Header) -> Header:
        experts, rows, columns = stack.shape
        return Header(stack.dtype, (experts, columns, rows))

    def _decode_joint(self, codes: list[Header], scales: list[Header], heads: int) -> list[Header]:
        return [Header("F32", each.shape) for each in codes]

    def _joined(self, blocks: Header) -> Header:
        *others, groups, size = blocks.shape
        return Header(blocks.dtype, (*others, groups * size))


def check_files(plan: Plan) -> None:
    """Refuse what loading would, as far as the headers of the files on disk tell."""
    model = plan.checkpoint.architecture()
    parts: list[tuple[Checkpoint, Architecture | DraftSpec]] = [(plan.checkpoint, model)]
    if plan.speculation and (draft := plan.speculation.draft(model)):
        parts.append((plan.speculation.checkpoint or plan.checkpoint, draft))
    for checkpoint, architecture in parts:
        folder = Path(checkpoint.path)
        if checkpoint.random_weights or not folder.is_dir():
            continue
        # A folder of config.json alone, or of a download to come, can still be planned for.
        if not (has_weights(folder) or any(file.suffix in UNREAD for file in folder.iterdir())):
            continue
        files = [("", shard) for shard in fetch_weights(checkpoint.path)]
        files += module_files(checkpoint.path, folder, architecture)
        tensors = (
            (prefix + name, header, file.name)
            for prefix, file in files
            for name, header in read_header(file).items()
        )
        _Headers(architecture, tensors, plan.quantization.storage)
