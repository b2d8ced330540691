defaults:
  - deepseek_r1
