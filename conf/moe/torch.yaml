_target_: framework.planner.backends.TorchMoe
