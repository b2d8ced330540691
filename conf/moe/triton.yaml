_target_: framework.planner.backends.TritonMoe
