_target_: framework.planner.backends.TritonLora
