"""Operations on a rank's adapters, between two steps."""

from typing import TYPE_CHECKING

import msgspec

from framework.errors import PartitaError
from framework.planner.plan import Plan
from framework.protocol import AdapterFolder, Control, Reply
from framework.runner.runner import Runner

if TYPE_CHECKING:
    from framework.parallel.world import World


class Upkeep:
    def __init__(self, runner: Runner, plan: Plan, world: "World | None") -> None:
        self._runner, self._plan, self._world = runner, plan, world

    def __call__(self, command: Control) -> Reply:
        try:
            self._run(command)
        except PartitaError as error:
            return Reply(command.id, str(error))
        return Reply(command.id)

    def _run(self, command: Control) -> None:
        adapters = self._runner.adapters
        assert adapters, "the frontend asks only if lora= is set"
        if command.operation == "load_adapter":
            folder = msgspec.json.decode(command.argument, type=AdapterFolder)
            adapters.load(folder.id, folder.path)
        else:
            adapters.unload(int(command.argument))
