_target_: framework.tasks.tune.run
seconds: 600         # the time budget; run again to go on
tokens: null         # token counts to tune, as a list of powers of two; null: all that a step can have
workers: null        # processes that compile; null: one for each core but one
