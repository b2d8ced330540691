_target_: model_zoo.qwen2_moe.describe
