_target_: framework.planner.formats.Fp8
