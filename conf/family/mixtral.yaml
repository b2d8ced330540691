_target_: model_zoo.mixtral.describe
