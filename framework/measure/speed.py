"""A workload against a running server. Ours and a peer's are treated alike."""

import logging
from contextlib import suppress
from http import HTTPStatus
from typing import Any

import msgspec

from framework.config.measuring import SloConfig
from framework.errors import ConfigError, PartitaError
from framework.measure.clients import Timing, send
from framework.measure.endpoint import Endpoint, ServerRefusal
from framework.measure.figures import search_rates, summarize
from framework.measure.results import Load
from framework.measure.workloads import Request, Workload

logger = logging.getLogger(__name__)

FLUSH_ROUTES = ("/flush_cache?timeout=30", "/reset_prefix_cache")  # SGLang's and ours; vLLM's
OUR_FAULT = (HTTPStatus.BAD_REQUEST, HTTPStatus.NOT_FOUND, HTTPStatus.UNPROCESSABLE_ENTITY)


class _Model(msgspec.Struct):
    id: str


class _Models(msgspec.Struct):
    data: list[_Model]


class LoadGenerator:
    def __init__(
        self, endpoint: Endpoint, model: str | None, workload: Workload, slo: SloConfig
    ) -> None:
        self._endpoint, self._workload, self._slo = endpoint, workload, slo
        self.model = model or _first_model(endpoint)

    def run(self, find_rate: bool) -> tuple[Load, list[Load]]:
        """The pass to report, and every pass of the search, if one is asked for."""
        workload = self._workload
        if workload.is_synthetic or self._flush():  # a file's warm-up must not stay cached
            self._send(workload.warm_up(), workload.config.clients)
        rate = workload.config.rate
        if not find_rate:
            return self._measure(rate), []
        # A short burst can meet a target at a rate that the server could never keep up. So the
        # search starts from the rate at which it serves the requests when they all come at once.
        capacity = self._measure(None, len(workload.requests)).requests_s
        loads = search_rates(self._measure, min(capacity, rate or capacity))
        met = [rate for rate, load in loads.items() if load.meets_slo]
        return loads[max(met, default=min(loads))], [loads[rate] for rate in sorted(loads)]

    def kv_tokens(self) -> int | None:
        with suppress(PartitaError, msgspec.DecodeError, LookupError, TypeError, ValueError):
            info: Any = msgspec.json.decode(self._endpoint.call("/get_server_info"))
            return int(info["max_total_num_tokens"])
        return None

    def _measure(self, rate: float | None, clients: int | None = None) -> Load:
        workload, requests = self._workload, self._workload.requests
        if not self._flush():
            if workload.is_synthetic:
                requests = workload.unseen(requests)
            else:
                logger.warning("The server's cache cannot be flushed; earlier runs may speed this")
        clients = clients or workload.config.clients
        pace = f"at {rate:.3g}/s" if rate else f"from {clients} clients"
        logger.info("Sending %d requests %s", len(requests), pace)
        timings = self._send(requests, clients, workload.arrivals(rate) if rate else None)
        return summarize(timings, rate, self._slo)

    def _send(
        self, requests: list[Request], clients: int, arrivals: list[float] | None = None
    ) -> list[Timing]:
        timings = send(self._endpoint, self.model, requests, clients, arrivals)
        if refused := next((each for each in timings if each.status in OUR_FAULT), None):
            raise ConfigError(f"{refused.place}: the server answered {refused.error}")
        if failed := [each for each in timings if each.error]:
            if len(failed) == len(timings):
                raise PartitaError(f"every request failed; the first: {failed[0].error}")
            self._endpoint.call("/v1/models")  # figures of a server that has died mean nothing
        return timings

    def _flush(self) -> bool:
        for route in FLUSH_ROUTES:
            with suppress(ServerRefusal):
                self._endpoint.call(route, {}, admin=True)
                return True
        return False


def _first_model(endpoint: Endpoint) -> str:
    try:
        return msgspec.json.decode(endpoint.call("/v1/models"), type=_Models).data[0].id
    except (msgspec.DecodeError, UnicodeError, IndexError):
        raise PartitaError(
            f"{endpoint.url}/v1/models lists no model; name one in model.served_name"
        ) from None
