# Qwen3.8-Flash-Next on two H200s. Its n-gram table too is converted to FP8 as it loads.
defaults:
  - override /model: qwen3_8_flash_next
  - override /quant: fp8
  - override /hardware: h200

tp: 2
