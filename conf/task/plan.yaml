_target_: framework.tasks.plan.run
