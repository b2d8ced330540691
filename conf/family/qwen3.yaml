_target_: model_zoo.qwen3.describe
