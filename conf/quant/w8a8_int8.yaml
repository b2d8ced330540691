_target_: framework.planner.formats.Int8
