_target_: model_zoo.glm4_moe.describe
