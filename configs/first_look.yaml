# Where to start: statistics of every module and operator, for the first three steps.
# npu_probe.capture(model, "runs/npu", config="configs/first_look.yaml")
level: mix
task: statistics
steps: 0-2
