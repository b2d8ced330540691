"""A model's next-token distributions along a text, and how far two models' lie apart."""

from dataclasses import dataclass

import msgspec
import numpy as np
from numpy.typing import NDArray

from framework.measure.endpoint import Endpoint
from framework.measure.results import Accuracy

TOP_TOKENS = 256
SMALLEST_REST = 1e-6  # float32 logprobs cannot tell a smaller remainder from none


@dataclass(frozen=True)
class Scores:
    """One row for each predicted token."""

    logprobs: NDArray[np.float32]  # [N], of the text's own tokens
    top_ids: NDArray[np.int32]  # [N, K], the likeliest first
    top_logprobs: NDArray[np.float32]  # [N, K]

    @property
    def perplexity(self) -> float:
        return float(np.exp(-self.logprobs.mean(dtype=np.float64)))


class _Scored(msgspec.Struct, array_like=True, gc=False):
    logprob: float | None
    token: int


class _Meta(msgspec.Struct):
    input_token_logprobs: list[_Scored]
    input_top_logprobs: list[list[_Scored] | None]


class _Reply(msgspec.Struct):
    meta_info: _Meta


def score(endpoint: Endpoint, windows: list[list[int]], vocabulary: int) -> Scores:
    own, ids, top = [], [], []
    for window in windows:
        body = {
            "input_ids": window,
            "sampling_params": {"max_new_tokens": 0},
            "return_logprob": True,
            "logprob_start_len": 0,
            "top_logprobs_num": min(TOP_TOKENS, vocabulary),
        }
        meta = msgspec.json.decode(endpoint.call("/generate", body), type=_Reply).meta_info
        rows = [row or [] for row in meta.input_top_logprobs[1:]]  # nothing predicts the first
        own.append(np.array([each.logprob for each in meta.input_token_logprobs[1:]], np.float32))
        ids.append(np.array([[each.token for each in row] for row in rows], np.int32))
        top.append(np.array([[each.logprob for each in row] for row in rows], np.float32))
    return Scores(np.concatenate(own), np.concatenate(ids), np.concatenate(top))


def compare(scores: Scores, reference: Scores | None) -> Accuracy:
    if reference is None:
        return Accuracy(tokens=len(scores.logprobs), perplexity=scores.perplexity)
    kl = divergences(reference, scores)
    return Accuracy(
        tokens=len(scores.logprobs),
        perplexity=scores.perplexity,
        reference_perplexity=reference.perplexity,
        kl=float(kl.mean()),
        kl_p99=float(np.percentile(kl, 99)),
        top1_agreement=float((scores.top_ids[:, 0] == reference.top_ids[:, 0]).mean()),
    )


def divergences(p: Scores, q: Scores) -> NDArray[np.float64]:
    """KL(p || q) at each position, over the tokens that both list and one class for the rest.

    Merging tokens can only lower a divergence, so this is a lower bound on the exact one.
    """
    result = np.empty(len(p.logprobs))
    for row in range(len(result)):
        _, in_p, in_q = np.intersect1d(p.top_ids[row], q.top_ids[row], True, return_indices=True)
        log_p, log_q = _with_rest(p.top_logprobs[row, in_p]), _with_rest(q.top_logprobs[row, in_q])
        shared = np.exp(log_p) @ (log_p - log_q)
        result[row] = max(shared, _bound_from_missing(p, q, row, in_p), 0)
    return result


def _with_rest(logprobs: NDArray[np.floating]) -> NDArray[np.float64]:
    wide = logprobs.astype(np.float64)
    return np.append(wide, np.log(max(1 - np.exp(wide).sum(), SMALLEST_REST)))


def _bound_from_missing(p: Scores, q: Scores, row: int, in_p: NDArray[np.intp]) -> float:
    """A broken model shares few tokens with its reference, and would look close without this.

    A token that q does not list is no likelier than the last one that it does.
    """
    missing = np.delete(p.top_logprobs[row], in_p).astype(np.float64)
    ceiling = float(q.top_logprobs[row, -1])
    missing = missing[missing > ceiling]
    if not len(missing):
        return 0.0
    log_p, log_q = _with_rest(missing), _with_rest(np.full(len(missing), ceiling))
    return float(np.exp(log_p) @ (log_p - log_q))
