_target_: model_zoo.hy_v4.describe
