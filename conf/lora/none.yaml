# No adapters.
_target_: null
