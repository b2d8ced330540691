# This machine: its GPUs if it has any, or else its CPU.
device: auto
