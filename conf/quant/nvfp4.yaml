_target_: framework.planner.formats.Nvfp4
