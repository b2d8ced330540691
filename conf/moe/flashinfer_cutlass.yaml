_target_: framework.planner.backends.CutlassMoe
