_target_: model_zoo.mistral.describe
