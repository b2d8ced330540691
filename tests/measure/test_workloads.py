import json
from itertools import pairwise
from statistics import fmean, stdev

import pytest

from framework.config.compose import compose
from framework.errors import ConfigError
from framework.measure.workloads import Workload

CHAT = [{"role": "user", "content": "héllo\u2028"}]
LINES = [
    {"id": 1, "prompt": "=1+1", "max_tokens": 3, "temperature": 0, "answer": "2"},
    {"messages": CHAT, "max_completion_tokens": 4, "top_p": None},
    {"custom_id": "a", "url": "/v1/completions", "body": {"model": "x", "prompt": [5, 6]}},
    "bare",
]
CLEAN = "".join(json.dumps(line, ensure_ascii=False) + "\n" for line in LINES)


def workload(*overrides, vocabulary=None):
    config = compose(overrides)
    return Workload(config.workload, config.seed, vocabulary)


@pytest.mark.parametrize(
    ("name", "shape"),
    [
        ("single", (1, 4, 512, 1024)),
        ("chat", (32, 128, 125284, 32313)),
        ("batch", (256, 768, 196188, 198180)),
        ("prefix", (64, 256, 819357, 32034)),
        ("prefill", (8, 32, 131072, 32)),
        ("long", (3, 6, 166188, 566)),
        ("agent", (8, 64, 602932, 6027)),
        ("penalty", (96, 96, 27538, 37335)),
        ("logprobs", (48, 96, 19363, 11251)),
        ("grammar", (48, 96, 18774, 10680)),
    ],
)
def test_a_standard_workload_never_changes(name, shape):
    """Figures of different releases, and of other servers, must stay comparable."""
    drawn = workload(f"workload={name}")
    prompt = sum(len(each.fields["prompt"]) for each in drawn.requests)
    output = sum(each.fields["max_tokens"] for each in drawn.requests)
    assert (drawn.config.clients, len(drawn.requests), prompt, output) == shape


def test_prefixes_are_shared_in_eight_groups_and_not_with_the_warm_up():
    drawn = workload("workload=prefix", vocabulary=512)
    starts = {tuple(each.fields["prompt"][:3072]) for each in drawn.requests}
    assert len(starts) == 8 and max(map(max, starts)) < 512
    assert not starts & {tuple(each.fields["prompt"][:3072]) for each in drawn.warm_up()}


def test_arrivals_are_poisson():
    arrivals = workload("workload.requests=4000", "workload.prompt_tokens=1").arrivals(50)
    gaps = [later - earlier for earlier, later in pairwise(arrivals)]
    assert fmean(gaps) == pytest.approx(1 / 50, rel=0.01)
    assert stdev(gaps) == pytest.approx(1 / 50, rel=0.1)


@pytest.mark.parametrize(
    "data",
    [
        CLEAN.encode(),
        CLEAN.replace('"max_tokens": 3', '"max_tokens": 3.0').encode(),
        ("\n" + CLEAN.replace("\n", "\r\n \r\n")).encode("utf-8-sig"),
        CLEAN.rstrip().encode("utf-16"),
    ],
)
def test_a_file_of_prompts(write, data):
    requests = workload("workload=file", f"workload.path={write('my prompts', data)}").requests
    assert [(each.route, each.fields) for each in requests] == [
        ("/v1/completions", {"prompt": "=1+1", "max_tokens": 3, "temperature": 0}),
        ("/v1/chat/completions", {"messages": CHAT, "max_tokens": 4}),
        ("/v1/completions", {"prompt": [5, 6], "max_tokens": 256}),
        ("/v1/completions", {"prompt": "bare", "max_tokens": 256}),
    ]
    assert type(requests[0].fields["max_tokens"]) is int


@pytest.mark.parametrize(
    ("data", "expected"),
    [
        ('"a"\n\n{"prompt": "b"', "line 3: .*one JSON value on each line"),
        ('"a"\n{"question": "b"}', 'line 2: use {"prompt"'),
        ('{"prompt": ""}', "line 1: use"),
        ('{"prompt": "a", "max_tokens": "9"}', "line 1: max_tokens must be"),
        ('"a"\n"caf\xe9"'.encode("latin-1"), "line 2: not UTF-8"),
        ("\n", "is empty"),
    ],
)
def test_a_faulty_file_is_explained(write, data, expected):
    with pytest.raises(ConfigError, match=f"workload.path=.*bad.jsonl.*{expected}"):
        workload("workload=file", f"workload.path={write('bad.jsonl', data)}")
