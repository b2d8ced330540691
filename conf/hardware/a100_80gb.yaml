# Nine tenths of the nominal bandwidth, and eight tenths of the nominal dense arithmetic.
device: cuda
gpu:
  name: A100-SXM4-80GB
  sm: 80
  memory_gib: 79.2
  terabytes_per_second: 1.8
  teraflops_16bit: 250
  teraflops_8bit: 500
