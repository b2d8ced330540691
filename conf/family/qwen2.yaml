_target_: model_zoo.qwen2.describe
