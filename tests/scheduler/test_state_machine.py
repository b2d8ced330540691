"""Any order of arrivals, aborts, steps and controls, in a pool small enough to thrash."""

from array import array
from collections import Counter

from hypothesis import settings
from hypothesis import strategies as st
from hypothesis.stateful import RuleBasedStateMachine, initialize, invariant, precondition, rule

from framework.cache.journal import BlockRemoved, BlockStored
from framework.protocol import Abort, LogprobsRequest
from tests.scheduler.paged_model import POISON, Rig

STEMS = [[0] * 24, [0] * 6 + [1] * 18, list(range(24))]
FEATURES = [
    {},
    {"stop_token_ids": (3,)},
    {"logprobs": LogprobsRequest()},
    {"logprobs": LogprobsRequest(prompt_from=1)},
    {"logprobs": LogprobsRequest(prompt_from=5), "stop_token_ids": (2,)},
    {"pooling": "mean"},
    {"pooling": "last"},
    {"return_experts": True, "stop_token_ids": (4,)},
    {"cache_salt": "other"},
    *({"adapter": adapter} for adapter in (1, 2, 3)),
]
REQUESTS = st.fixed_dictionaries(
    {
        "stem": st.sampled_from(STEMS),
        "length": st.integers(1, 14),
        "tail": st.lists(st.sampled_from([1, 2, 3, 4, 5, POISON]), max_size=2),
        "max_tokens": st.sampled_from([30, 9, 4, 1, 0]),
        "features": st.sampled_from(FEATURES),
        "priority": st.integers(-1, 1),
        "embedded": st.booleans(),
    }
)
CACHES = st.fixed_dictionaries(
    {
        "eviction": st.sampled_from(["lru", "lfu"]),
        "host_pages": st.sampled_from([40, 3, 0, 1]),
        "write_policy": st.sampled_from(["write_back", "write_through", "write_through_selective"]),
        "events": st.sampled_from(["on", None]),
    }
)


class Serving(RuleBasedStateMachine):
    @initialize(
        pages=st.integers(4, 12),
        page_size=st.sampled_from([2, 1, 4]),
        budget=st.sampled_from([4, 7, 32]),
        reuse=st.sampled_from([True, True, False]),
        depth=st.sampled_from([2, 1, 3]),
        cache=CACHES,
        order=st.sampled_from(["fcfs", "longest_prefix"]),
        drafts=st.sampled_from([0, 3, 1]),
    )
    def build(self, pages, page_size, budget, reuse, depth, cache, order, drafts):
        self.capacity, self.mirror = pages * page_size, {"GPU": set(), "CPU": set()}
        drafts = min(drafts, page_size - 1, budget - 4)
        options = {"cache": cache, "order": order, "drafts": drafts, "slots": 2}
        self.rig = Rig(pages, page_size, 4, budget, reuse, steps_in_flight=depth, **options)

    @rule(requests=st.lists(REQUESTS, min_size=1, max_size=4))
    def arrive(self, requests):
        for request in requests:
            self.submit(**request)

    def submit(self, stem, length, tail, max_tokens, features, priority, embedded):
        prompt = (stem[:length] + tail)[: self.capacity]
        if embedded:
            features = features | {"embeddings": array("i", prompt).tobytes()}
            prompt = [0] * len(prompt)
        max_tokens = min(max_tokens, self.capacity - len(prompt))
        self.rig.submit(prompt, max_tokens, priority=priority, **features)

    @rule(times=st.integers(1, 12))
    def step(self, times):
        for _ in range(times):
            self.rig.turn()
            self.pages_are_accounted_for()

    @precondition(lambda self: self.rig.requests)
    @rule(age=st.integers(0, 5))
    def abort(self, age):
        self.rig.commands.append(Abort([max(len(self.rig.requests) - 1 - age, 0)]))

    @rule()
    def flush(self):
        if self.rig.control("flush_cache") is None:
            assert self.rig.stats.cached_pages == self.rig.stats.held_pages == 0

    @rule(turns=st.integers(0, 2))
    def pause_and_resume(self, turns):
        self.rig.control("pause")
        self.rig.turn(turns)
        assert not self.rig.model.in_flight
        self.rig.control("resume")

    @rule(weights_changed=st.booleans())
    def retract(self, weights_changed):
        self.rig.control("pause")
        self.rig.scheduler.retract()
        if weights_changed:
            self.rig.scheduler.invalidate()
        assert self.rig.scheduler.stats().held_pages == 0
        self.rig.control("resume")

    @invariant()
    def events_tell_what_both_tiers_hold(self):
        pool = self.rig.scheduler.pool
        if not getattr(pool, "journal", None):
            return
        for event in pool.journal.take():
            if isinstance(event, BlockStored):
                self.mirror[event.medium].update(event.block_hashes)
            elif isinstance(event, BlockRemoved):
                self.mirror[event.medium].difference_update(event.block_hashes)
            else:
                self.mirror = {"GPU": set(), "CPU": set()}
        held = {
            "GPU": [node.digest for node in pool._tree._nodes.values()],
            "CPU": pool.host._slots,
        }
        for medium, digests in held.items():
            assert self.mirror[medium] == {int.from_bytes(d[:8], signed=True) for d in digests}
        slots = [*pool.host._free, *pool.host._slots.values()]
        assert sorted(slots) == list(range(pool.host.total))

    @invariant()
    def pages_are_accounted_for(self):
        scheduler = self.rig.scheduler
        pool, tree = scheduler.pool, scheduler.pool._tree
        holders = {*scheduler._unfinished.values(), *(left for _, left in scheduler._leaving)}
        tables = [sequence.table for sequence in holders]
        private = [page for table in tables for page in table.pages[len(table.path) :]]
        nodes = list(tree._nodes.values())
        pages = pool._free + private + [node.page for node in nodes]
        assert sorted(pages) == list(range(1, pool.total + 1))

        pins = Counter(node for table in tables for node in table.path)
        assert all(node.pins == pins[node] for node in nodes)
        queue = [node for worth in sorted(tree._unpinned) for node in tree._unpinned[worth]]
        age = {node: index for index, node in enumerate(queue)}
        assert set(age) == set(nodes) - set(pins)
        for node in nodes:
            parent = node.edge[0]
            assert parent not in age or age[node] < age[parent]

    def teardown(self):
        if hasattr(self, "rig"):
            self.rig.run()
            self.rig.check_replies()


TestServing = Serving.TestCase
TestServing.settings = settings(
    max_examples=300, stateful_step_count=25, derandomize=True, deadline=None, database=None
)
