"""Assembles the ranks and a frontend. The ranks start first: they take the longest."""

import asyncio
import logging
import sys
from pathlib import Path
from typing import TYPE_CHECKING

from msgspec import structs

from framework.checkpoint import fetch_metadata, read_optional
from framework.config.schema import Config
from framework.engine.supervisor import Supervisor
from framework.errors import PartitaError
from framework.frontend.errors import CallError, Unavailable
from framework.frontend.threads import in_daemon_thread
from framework.planner.plan import Plan
from framework.protocol import EngineLink, Progress, Ready

if TYPE_CHECKING:
    from framework.frontend.frontend import Frontend
    from framework.frontend.model import ServedModel
    from framework.frontend.training import Training

logger = logging.getLogger(__name__)

_WHOLE_CALL_LIMITS = ("prompts", "sequences", "logit_bias", "expanded_bytes", "call_pixels")
_UNSHARED_MATCH_SECONDS = 2.0  # a slow grammar delays only its own program


class Service:
    """A `shared` service has competing callers, so it bounds the queue and each call's size."""

    def __init__(
        self, config: Config, plan: Plan, *, shared: bool, link: EngineLink | None = None
    ) -> None:
        self._config, self._plan, self._shared = config, plan, shared
        self._link = link or Supervisor(plan)
        self._ranks: asyncio.Task[Ready] | None = None
        self._frontend: Frontend | None = None
        self.training: Training  # once started
        self.failure: asyncio.Future[PartitaError] = asyncio.get_running_loop().create_future()

    async def launch(self) -> None:
        """Start the ranks' processes, without waiting for them to load."""
        if self._ranks is None:
            self._ranks = asyncio.create_task(self._link.start(self._on_progress, self._on_failure))
            await asyncio.sleep(0)

    async def start(self) -> "Frontend":
        await self.launch()
        assert self._ranks
        # Imported only now, while the ranks load.
        from framework.frontend.frontend import Frontend
        from framework.frontend.training import Training

        config, plan = self._config, self._plan
        model = await in_daemon_thread(_load_model, config, plan)
        ready = await self._ranks
        if self.failure.done():
            raise self.failure.result()
        limits, max_queued = config.server.limits, config.scheduler.max_queued
        if not self._shared:
            lifted = dict.fromkeys(_WHOLE_CALL_LIMITS, sys.maxsize)
            seconds = limits.match_seconds or _UNSHARED_MATCH_SECONDS
            limits = structs.replace(limits, match_seconds=seconds, **lifted)
        self._frontend = Frontend(
            self._link,
            model,
            ready,
            limits,
            plan.scheduler.max_running,
            max_queued if self._shared else None,
            config.scheduler.max_wait_seconds,
        )
        self.training = Training(self._frontend, plan, config.model.config_overrides)
        return self._frontend

    async def close(self) -> None:
        if self._frontend:
            self._frontend.close(Unavailable("the engine was closed"))
        await self._link.close()
        if self._ranks:
            await asyncio.gather(self._ranks, return_exceptions=True)

    def _on_progress(self, progress: Progress) -> None:
        if self._frontend:
            self._frontend.on_progress(progress)

    def _on_failure(self, message: str) -> None:
        if self._frontend:
            self._frontend.close(CallError(f"the engine failed: {message}", 503))
        self.failure.set_result(PartitaError(message))


def _load_model(config: Config, plan: Plan) -> "ServedModel":
    from framework.frontend.chat.dialect import Dialect, check_parser_names
    from framework.frontend.chat.template import load_templates, stored_source
    from framework.frontend.defaults import read_defaults
    from framework.frontend.images.sources import Vision
    from framework.frontend.model import ServedModel, find_tokenizer
    from framework.frontend.scoring.abilities import find_abilities

    chosen = config.model
    check_parser_names(chosen.tool_parser, chosen.reasoning_parser, config.catalog)
    folder = _metadata_folder(plan)
    stored = read_optional(folder / "generation_config.json") if folder else {}
    defaults = read_defaults(plan.checkpoint.config, stored, chosen.generation_overrides)
    tokenizer, dialect = find_tokenizer(folder), None
    if folder and tokenizer and not plan.encoder:
        templates = load_templates(folder, tokenizer, chosen.chat_template)
        if "default" in templates:
            parsers = chosen.tool_parser, chosen.reasoning_parser
            declared = tokenizer.config.get("response_template")
            dialect = Dialect(templates, *parsers, config.catalog, declared)
    architecture, vision = plan.checkpoint.architecture(), None
    if architecture.tower:
        hosts = config.server.image_hosts or ()
        vision = Vision(architecture.tower, chosen.max_image_tokens, hosts)
    source = stored_source(folder, tokenizer) if folder and tokenizer else ""
    values = plan.checkpoint.config
    return ServedModel(
        name=plan.served_name,
        aliases=tuple(chosen.aliases or ()),
        escape_special_tokens=bool(chosen.escape_special_tokens),
        vocabulary=architecture.vocabulary,
        hidden=architecture.hidden,
        has_experts=bool(architecture.moe_layers),
        reads_token_ids=architecture.reads_token_ids,
        defaults=defaults,
        tokenizer=tokenizer,
        dialect=dialect,
        adapters=plan.lora.adapters if plan.lora else None,
        abilities=find_abilities(architecture, values, tokenizer, source, chosen.reranker),
        vision=vision,
    )


def _metadata_folder(plan: Plan) -> Path | None:
    try:
        return fetch_metadata(plan.checkpoint.path, plan.checkpoint.revision)
    except PartitaError as error:
        if not plan.checkpoint.random_weights:
            raise
        logger.info("Going on without the checkpoint's files: %s", error)
        return None
