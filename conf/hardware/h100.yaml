# The SXM card. Rates are what large copies and GEMMs reach; the 8-bit one is assumed.
device: cuda
gpu:
  name: H100 80GB HBM3
  sm: 90
  memory_gib: 79.2
  terabytes_per_second: 3.0
  teraflops_16bit: 798
  teraflops_8bit: 1500
