"""The block boundary of a small step on several GPUs, with the sum over ranks inside it."""
