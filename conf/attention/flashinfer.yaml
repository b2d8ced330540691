_target_: framework.planner.backends.FlashInferAttention
