_target_: model_zoo.llama.describe
