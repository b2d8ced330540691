# An H100's arithmetic, and nine tenths of the nominal 4.8 TB/s.
device: cuda
gpu:
  name: H200
  sm: 90
  memory_gib: 139.8
  terabytes_per_second: 4.3
  teraflops_16bit: 798
  teraflops_8bit: 1500
