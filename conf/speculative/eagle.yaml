_target_: model_zoo.eagle.describe
