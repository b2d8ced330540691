_target_: framework.planner.backends.TorchSampler
