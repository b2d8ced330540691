"""Bounds on what a call grows to, once each of its sequences has a copy of its inputs."""

from collections.abc import Sequence

from framework.config.server import EXPANDED_BYTES, LOGIT_BIAS, Limits
from framework.frontend.errors import RequestError
from framework.frontend.request import Job
from framework.protocol import Submit

_USUAL_ENTRIES = 1024  # so many are free for each sequence, so that a large batch may use some


def check_biases(jobs: Sequence[Job], limits: Limits) -> None:
    """A step visits every entry. Under `min_tokens`, stop ids are such entries too."""
    params = [job.params for job in jobs]
    sizes = [(each.n, len(each.logit_bias) + len(each.stop_token_ids)) for each in params]
    count = sum(n * max(size - _USUAL_ENTRIES, 0) for n, size in sizes)
    if count > (most := limits.logit_bias or LOGIT_BIAS):
        biased = any(len(each.logit_bias) > len(each.stop_token_ids) for each in params)
        problem = f"has {count} entries past each sequence's first {_USUAL_ENTRIES}, over {most}"
        field = "logit_bias" if biased else "stop_token_ids"
        raise RequestError(field, f"{problem} (server.limits.logit_bias)")


def check_expansion(sequences: Sequence[tuple[int, Submit]], limits: Limits) -> None:
    """`sequences` holds each prompt's `n` and its `Submit`."""
    size = sum(n * _bytes(submit) for n, submit in sequences)
    if size > (most := limits.expanded_bytes or EXPANDED_BYTES):
        field = "n" if any(n > 1 for n, _ in sequences) else "prompt"
        problem = (
            f"makes {size} bytes of inputs and prompt logprobs over all sequences, more than {most}"
        )
        raise RequestError(field, f"{problem} (server.limits.expanded_bytes); split the call")


def _bytes(submit: Submit) -> int:
    sampling = submit.sampling
    ids = len(submit.prompt) + len(submit.stop_token_ids) + sum(map(len, sampling.banned))
    grammar = len(submit.grammar.text) if submit.grammar else 0
    blobs = len(submit.embeddings or b"") + len(sampling.allowed) + grammar
    return 4 * ids + 12 * len(sampling.logit_bias) + blobs + 16 * _prompt_alternatives(submit)


def _prompt_alternatives(submit: Submit) -> int:
    """The count of a prompt's top logprobs. They all travel in one message and one event."""
    if (wanted := submit.logprobs) is None or wanted.prompt_from is None:
        return 0
    alternatives = max(wanted.top - 1, 0) + len(wanted.token_ids)  # evaluations ask for the top one
    return (len(submit.prompt) - wanted.prompt_from) * alternatives
