# Every key and its default. The comments become the reference in docs/configuration.md.
defaults:
  - _self_
  - task: serve
  - model: smollm2
  - quant: auto
  - attention: auto
  - moe: auto
  - sampler: auto
  - cache: radix
  - speculative: none
  - lora: none
  - hardware: auto
  - parallel: auto
  - workload: chat
  - slo: default
  - server: default

device: auto             # auto: the GPU if there is one
dtype: auto              # auto: float32 on the CPU, the checkpoint's 16-bit type on a GPU
tp: 1                    # ranks that split each layer, one GPU each
pp: 1                    # pipeline stages, of tp ranks each
dp: 1                    # replicas behind one port, of pp * tp ranks each
memory_fraction: 0.95    # of the whole GPU (or RAM), for weights, KV pool and workspace
cuda_graphs: true        # replay steps as CUDA graphs where the backends allow it
deterministic: false     # on a GPU: the same bits for a request, whatever runs beside it
seed: 0                  # for random weights
cache_dir: ~/.cache/partita  # compiled kernels, tuned tables and check results
prompt: null             # the text for task=generate, taken literally
input: null              # a JSONL file of requests for task=generate
output: null             # the task's result file

model:
  path: null             # a folder or a hub id; null: the preset's checkpoint
  revision: null         # a branch, tag or commit on the hub
  served_name: null      # the name in the API; null: the path
  aliases: null          # a list of further names that requests may use
  max_len: null          # prompt and output together; null: all that model and KV pool allow
  weights: checkpoint    # random: no download, for measuring speed
  chat_template: null    # a Jinja file, or the template itself, in place of the checkpoint's
  escape_special_tokens: null  # true: a control token spelt in a user's or a tool's message stays text
  images: null           # false: leave the vision tower out; null: load it if there is one
  max_image_tokens: null  # a larger picture is shrunk to so many; null: as its processor says
  reranker: null         # qwen3: score pairs with Qwen3-Reranker's prompt
  tool_parser: auto      # how tool calls are read from the output; docs/tools.md lists the forms
  reasoning_parser: auto  # how reasoning is told from the answer
  config_overrides: {}   # laid over config.json
  generation_overrides: {}  # laid over generation_config.json

quant:
  scheme: null           # a variant of the format; null: its usual one
  modules: null          # formats for some modules, such as {none: [down_proj], fp8: [self_attn]}

cache:
  dtype: auto            # auto: the model's; fp8 halves the bytes of a 16-bit cache
  page_size: null        # tokens a page, a power of two; null: 16 on the CPU, 64 on a GPU
  pool_tokens: null      # null: what memory_fraction leaves on a GPU, a 16th of RAM on the CPU
  image_tokens: null     # of the tower's results that are kept; null: two largest images, or 16384
  eviction: lru          # which cached page goes first: the least recently or least often used
  host_gb: null          # each rank's host tier; needs cache=hierarchical
  write_policy: write_through  # when a page is copied to the host tier
  events: null           # a ZeroMQ address on which to publish KV events

speculative:
  path: null             # the draft's folder or hub id, for eagle, eagle3 and dflash
  tokens: 4              # the most draft tokens for a request in one step
  adaptive: true         # draft fewer, or none, when acceptance is low or the load is high

lora:
  adapters: {}           # name: folder, for the adapters to load at start-up
  slots: 8               # adapters on the device, and so in one batch
  max_rank: 64           # of any adapter

parallel:
  routing: prefix_aware  # how a request finds its replica
  dispatcher: auto       # how tokens reach whole experts on other ranks
  redundant_experts: 0   # further copies of the busiest experts, in each layer
  expert_counts: null    # a file saved from /expert_counts, to place the experts by
  share_device: false    # let ranks share a GPU; for testing, since it is slow
  all_reduce: auto       # of small steps; auto: whichever is faster at start-up

scheduler:
  max_batch_tokens: null  # tokens in one step; null: 8192 on a GPU, 512 on the CPU
  max_batch_patches: null  # of the images that begin in one step; null: 32768 on a GPU, 2048 on the CPU
  max_running: null      # requests in one step; null: 256 on a GPU, 32 on the CPU
  order: fcfs            # of waiting requests with one priority
  max_queued: 4096       # waiting requests; more are turned away
  max_wait_seconds: null  # after this long, a waiting request goes first, whatever its priority
  watchdog_seconds: 120  # a rank that makes no progress for this long ends the run
