_target_: framework.planner.backends.TritonKernelsMoe
