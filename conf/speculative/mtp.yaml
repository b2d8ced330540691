# Drafts come from the checkpoint's own multi-token prediction layer.
_target_: null
