_target_: framework.planner.formats.Unquantized
