ttft_ms: null             # the longest wait for a request's first token
tpot_ms: null             # the longest mean time between a request's later tokens
percentile: 99            # the share of requests, in percent, that must keep to both
max_kl: null              # the largest mean KL from the reference, in nats a token
min_top1_agreement: null  # the least share of positions with the reference's likeliest token
