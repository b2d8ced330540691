_target_: model_zoo.granite_moe.describe
