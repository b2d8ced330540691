"""The part of a control operation that every rank runs on its own device."""

import logging

from framework.protocol import Control, Reply
from framework.scheduler.step import Executor

logger = logging.getLogger(__name__)


def operate(executor: Executor, command: Control) -> Reply:
    match command.operation:
        case "count_experts":
            return Reply(command.id, loads=executor.count_experts())
        case "start_profile" | "stop_profile":
            try:
                if command.operation == "start_profile":
                    executor.start_profile(command.argument)
                else:
                    executor.stop_profile()
            except Exception as error:  # a profiler's trouble must not end the requests
                logger.warning("%s was refused: %s", command.operation, error)
                return Reply(command.id, str(error) or type(error).__name__)
        case "flush_cache" | "pause" | "resume" | "retract":
            pass  # the scheduler's alone
        case _:
            return executor.upkeep(command)
    return Reply(command.id)
