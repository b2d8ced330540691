"""The checks that a start makes after planning, run ahead for task=plan and for sweeps."""

from framework.config.schema import Config
from framework.planner.manifest.headers import check_files
from framework.planner.plan import Plan


def check_start(config: Config, plan: Plan) -> None:
    from framework.frontend.chat.dialect import check_parser_names
    from framework.frontend.chat.template import ChatTemplate, chosen_source

    model = config.model
    check_parser_names(model.tool_parser, model.reasoning_parser, config.catalog)
    if model.chat_template:
        ChatTemplate(chosen_source(model.chat_template), {})
    check_files(plan)
