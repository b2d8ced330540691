"""Reading checkpoints into a built model."""
