# This machine's CPU and RAM.
device: cpu
