from framework.layers.mlp.layer import MlpLayer
from framework.layers.moe.layer import MoeLayer


class ClampedMlpLayer(MlpLayer):
    pass


class ClampedMoeLayer(MoeLayer):
    shared_class = ClampedMlpLayer
