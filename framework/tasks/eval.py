"""`task=eval`: what a config costs in accuracy."""

from pathlib import Path

from framework.config.compose import Composed
from framework.config.convert import convert
from framework.files import check_distinct, write_json
from framework.measure.accuracy import SCORING_SERVER, Evaluator, Scoring
from framework.measure.launch import serve
from framework.measure.machine import describe_machine
from framework.measure.results import Result
from framework.measure.summary import summary
from framework.planner.planning import make_plan


def run(config: Composed) -> None:
    options = convert(config.task.options, Scoring, "task")
    check_distinct(config.output, config.input)
    plan = make_plan(config)
    evaluator = Evaluator(config, plan, options)
    hardware, gpus = describe_machine(config, plan)
    with serve(config.origin, SCORING_SERVER) as server:
        evaluator.score(server.endpoint)
    result = Result(
        task="eval",
        model=plan.served_name,
        hardware=hardware,
        gpus=gpus,
        accuracy=evaluator.accuracy(),
    )
    print(summary(result, config.slo))
    if config.output:
        write_json(Path(config.output), result)
