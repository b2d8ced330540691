_target_: framework.tasks.serve.run
