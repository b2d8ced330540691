"""What the device knows about each running request: one row of each table."""

from collections.abc import Iterable, Iterator
from typing import NamedTuple

import numpy as np
import torch

from framework.arithmetic import cdiv, round_up
from framework.cache.table import NO_PAGE
from framework.planner.plan import Plan
from framework.protocol import Submit
from framework.runner.transfer import to_device
from framework.scheduler.step import Admission, Step
from partita_kernels.attention.interface import Sequences
from partita_kernels.embedding.reference import SUPPLIED

LEAST_TEMPERATURE = 1e-6  # a lower temperature is greedy


class TableKey(NamedTuple):
    """Caches with equal keys are found through one page table."""

    group: int
    page: int = 0  # which of a block's pages it lists; a state's table lists them all
    scale: int = 1  # so many of the cache's own pages fill a plane


class _PageTable(NamedTuple):
    key: TableKey
    stride: int  # from one entry to the next, among a grant's pages
    start: int  # in the device's buffer
    host: np.ndarray


class Tables:
    """Tokens and pages live on the device, and only changes cross to it.

    One row past the requests' is for padding: its pages are all the padding page.
    """

    def __init__(self, plan: Plan, keys: Iterable[TableKey], device: torch.device) -> None:
        rows, groups = plan.scheduler.max_running, plan.cache.groups
        self.padding_row, self.page_size, self._device = rows, plan.cache.page_size, device
        self.row_tokens = round_up(plan.max_len + 1, 4)
        end = (rows + 1) * self.row_tokens
        self._page_tables = []
        for key in sorted(set(keys)):
            group = groups[key.group]
            blocks = cdiv(plan.max_len, self.page_size)
            columns, stride = (group.pages, 1) if group.kind == "state" else (blocks, group.pages)
            host = np.zeros((rows + 1, columns), np.int32)
            self._page_tables.append(_PageTable(key, stride, end, host))
            end += round_up(host.size, 4)
        self._buffer = torch.zeros(end, dtype=torch.int32, device=device)
        self.tokens = self._buffer[: (rows + 1) * self.row_tokens].view(rows + 1, -1)
        self.pages = {
            table.key: self._buffer[table.start :][: table.host.size].view(table.host.shape)
            for table in self._page_tables
        }
        # Requests whose leading entries here are equal share those tokens' KV.
        full = (table.host for table in self._page_tables if groups[table.key.group].kind == "full")
        self.shared_pages = next(full, None)
        # Under speculation: by how much this step's positions on the host are too high.
        self.lag = torch.zeros(rows + 1, dtype=torch.int32, device=device)
        self.requests: dict[int, Submit] = {}
        self.settings = np.zeros((rows + 1, 4), np.float32)  # as in `Draws`
        self.seeds = np.zeros((rows + 1, 2), np.uint32)
        # Whether a row needs more than the plain path, so that plain steps ask no request.
        self.stages = np.zeros((rows + 1, 3), bool)  # the sampler's
        self.adjusts, self.scores, self.filters = self.stages.T
        self.reports = np.zeros(rows + 1, bool)
        self.constrained = np.zeros(rows + 1, bool)
        self.supplies = np.zeros(rows + 1, bool)
        self.images_end = np.zeros(rows + 1, np.int64)  # the position after a row's last image
        self.image_rows: set[int] = set()  # the rows with images, so that text pays nothing

    def update(self, step: Step, blank_page: int) -> None:
        if not (step.admissions or step.page_grants):
            return
        places, values = [], []
        for admission in step.admissions:
            tokens = self._admit(admission)
            places.append(admission.row * self.row_tokens + np.arange(len(tokens)))
            values.append(tokens)
        for key, stride, start, host in self._page_tables:
            granted: list[int] = []
            pages: list[int] = []
            for row, group, block, ids in step.page_grants:
                if group == key.group:
                    own, first = ids[key.page :: stride], row * host.shape[1] + block
                    granted += range(first, first + len(own))
                    pages += own
            where, what = np.array((granted, pages), np.int64)
            host.flat[where] = np.where(what == NO_PAGE, blank_page, what) * key.scale
            places.append(where + start)
            values.append(host.flat[where])  # read back: of two grants for a block, the last holds
        patch = to_device(np.concatenate(places + values), self._device, torch.int64).view(2, -1)
        self._buffer.scatter_(0, patch[0], patch[1].int())

    def among_images(self, sequences: Sequences) -> Iterator[tuple[int, ...]]:
        """The row, start, count and first token of each sequence not yet past its last image."""
        for at in np.flatnonzero(sequences.starts < self.images_end[sequences.rows]).tolist():
            yield tuple(int(array[at]) for array in sequences[:4])

    def _admit(self, admission: Admission) -> np.ndarray:
        row, request = admission.row, admission.request
        sampling = request.sampling
        self.requests[row] = request
        greedy = sampling.temperature < LEAST_TEMPERATURE or sampling.top_k == 1
        filters = (sampling.top_k, sampling.top_p, sampling.min_p)
        self.settings[row] = (0, 0, 1, 0) if greedy else (sampling.temperature, *filters)
        self.seeds[row] = divmod(sampling.seed, 1 << 32)
        self.filters[row] = not greedy and filters != (0, 1, 0)
        changes = sampling.logit_bias, sampling.allowed, sampling.banned, request.min_tokens
        self.adjusts[row] = sampling.penalties != (1, 0, 0) or any(changes)
        self.scores[row] = request.logprobs is not None
        scores_prompt = request.logprobs and request.logprobs.prompt_from is not None
        self.reports[row] = bool(scores_prompt or request.pooling or request.return_experts)
        self.constrained[row] = request.grammar is not None
        self.supplies[row] = request.embeddings is not None
        tokens = np.array(request.prompt + admission.generated, np.int64)
        if request.embeddings is not None:
            tokens[: len(request.prompt)] = SUPPLIED
        if request.images:
            self.image_rows.add(row)
            self.images_end[row] = request.images[-1].end
            for image in request.images:
                tokens[image.offset : image.end] = SUPPLIED
        elif row in self.image_rows:
            self.image_rows.remove(row)
            self.images_end[row] = 0
        return tokens
