ttft_ms: null
tpot_ms: null
percentile: 99
