_target_: framework.planner.backends.FlashInferSampler
