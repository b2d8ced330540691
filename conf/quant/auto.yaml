# The format in which the checkpoint is stored.
_target_: null
