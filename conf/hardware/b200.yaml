# Nine tenths of the nominal bandwidth, and eight tenths of the nominal dense arithmetic.
device: cuda
gpu:
  name: B200
  sm: 100
  memory_gib: 178.3
  terabytes_per_second: 7.2
  teraflops_16bit: 1800
  teraflops_8bit: 3600
