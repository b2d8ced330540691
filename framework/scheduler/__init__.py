"""Which tokens run next. Plain data: no torch, no I/O."""
