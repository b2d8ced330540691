_target_: model_zoo.qwen4_exp.describe
