"""What the routes share."""

import time
from collections.abc import Awaitable, Callable
from dataclasses import dataclass, field
from functools import cached_property
from typing import TYPE_CHECKING

from framework.config.schema import Config
from framework.frontend.errors import Unavailable
from framework.frontend.frontend import Frontend
from framework.frontend.training import Training
from framework.planner.plan import Plan
from framework.server.connection import Connection
from framework.server.guard import Guard
from framework.server.openai.responses.store import Store

if TYPE_CHECKING:
    from framework.server.tracing import Tracing


@dataclass
class State:
    config: Config
    plan: Plan
    guard: Guard
    tracing: "Tracing | None" = None
    loaded: Frontend | None = None
    loaded_training: Training | None = None
    draining: bool = False
    open_calls: int = 0  # on the routes that run the model, from a whole body to the last byte
    started: int = field(default_factory=lambda: int(time.time()))

    @cached_property
    def responses(self) -> Store:
        server = self.config.server
        return Store(server.response_store_bytes, server.response_store_seconds)

    @property
    def frontend(self) -> Frontend:
        if self.loaded is None:
            raise Unavailable("the model is still loading")
        return self.loaded

    @property
    def training(self) -> Training:
        if self.loaded_training is None:
            raise Unavailable("the model is still loading")
        return self.loaded_training

    def accepting(self) -> Frontend:
        """The frontend, if it takes new work."""
        if self.draining:
            raise Unavailable("the server is shutting down")
        if not self.frontend.healthy:
            raise Unavailable("the engine has stopped")
        return self.frontend


Handler = Callable[[State, Connection], Awaitable[None]]
