"""Operations on a rank's weights, adapters and memory, between two steps."""

from typing import TYPE_CHECKING

from msgspec.json import decode

from framework.errors import PartitaError
from framework.planner.plan import ExpertCounts, Plan
from framework.protocol import AdapterFolder, Control, Memory, Reply, TrainerGroup, WeightUpdate
from framework.runner.runner import Runner
from framework.runner.sleep import Sleeper
from framework.runner.updates import Updater

if TYPE_CHECKING:
    from framework.parallel.world import World


class Upkeep:
    def __init__(self, runner: Runner, plan: Plan, world: "World | None") -> None:
        self._runner = runner
        self._updater = Updater(runner, plan, world.rank if world else 0)
        self._sleeper = Sleeper(runner, plan)

    def __call__(self, command: Control) -> Reply:
        try:
            return self._run(command)
        except PartitaError as error:
            if command.operation == "place_experts":  # its weights are half moved: end the rank
                raise
            return Reply(command.id, str(error))

    def _run(self, command: Control) -> Reply:
        updater, adapters, argument = self._updater, self._runner.adapters, command.argument
        match command.operation:
            case "check_weights":
                names = updater.check(decode(argument, type=WeightUpdate), command.payload)
                return Reply(command.id, tensors=names)
            case "apply_weights":
                transfer, writing = updater.apply()
                return Reply(command.id, transfer_seconds=transfer, apply_seconds=writing)
            case "join_trainer":
                updater.join(decode(argument, type=TrainerGroup))
            case "leave_trainer":
                updater.leave(argument)
            case "place_experts":
                updater.place_experts(decode(argument, type=ExpertCounts))
            case "sleep":
                self._sleeper.sleep(decode(argument, type=list[Memory]))
            case "wake":
                self._sleeper.wake(decode(argument, type=list[Memory]))
            case "capture_graphs":
                self._sleeper.capture_graphs()
            case "load_adapter" if adapters:
                folder = decode(argument, type=AdapterFolder)
                adapters.load(folder.id, folder.path)
            case "unload_adapter" if adapters:
                adapters.unload(int(argument))
            case other:
                raise PartitaError(f"this engine cannot run {other}")
        return Reply(command.id)
