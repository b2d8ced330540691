# One token for each request in a step.
_target_: null
