_target_: model_zoo.dflash.describe
