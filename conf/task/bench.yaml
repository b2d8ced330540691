_target_: framework.tasks.bench.run
url: null            # a running OpenAI-style server; null: start this config's
find_rate: false     # search for the highest workload.rate that meets the latency target
accuracy: null       # also run task=eval; null: in a sweep, or with `input` or an accuracy limit
reference: {}        # as for task=eval
