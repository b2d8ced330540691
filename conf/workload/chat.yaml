# Conversations. The other workloads start from this one.
clients: 32          # requests in flight, in a closed loop
rate: null           # Poisson arrivals a second, in place of the closed loop
requests: 128        # null: each line of the file once
prompt_tokens: 1024  # the mean, after any shared prefix
output_tokens: 256   # the mean; in a file, for the lines that set no max_tokens
prefix_tokens: 0     # shared within each of eight groups of requests
spread: 0.5          # lengths are uniform within this share of their mean
path: null           # the JSONL file of workload=file
turns: null          # each request is sent so often, about 512 tokens longer each time; null: once
fields: null         # laid over each drawn request, as in workload.fields.top_k=20
