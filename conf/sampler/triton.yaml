_target_: framework.planner.backends.TritonSampler
