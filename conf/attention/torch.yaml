_target_: framework.planner.backends.TorchAttention
