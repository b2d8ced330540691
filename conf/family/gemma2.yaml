_target_: model_zoo.gemma2.describe
