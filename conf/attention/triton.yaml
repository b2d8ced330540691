_target_: framework.planner.backends.TritonAttention
