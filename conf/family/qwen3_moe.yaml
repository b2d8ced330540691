_target_: model_zoo.qwen3_moe.describe
