# Hy4-preview on one node of eight H200s, converted to FP8 as it loads.
defaults:
  - override /model: hy4_preview
  - override /quant: fp8_block
  - override /hardware: h200

tp: 8
model:
  max_len: 131072
