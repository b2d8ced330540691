_target_: framework.planner.backends.TorchLora
