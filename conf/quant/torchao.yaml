_target_: framework.planner.formats.Torchao
