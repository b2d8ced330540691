_target_: framework.planner.backends.FlashInferLora
