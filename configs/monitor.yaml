# For a loss spike or a NaN that comes late: follows gradients and optimizer state, and captures the step after an alert.
dump_path: runs/monitor
level: L0
monitor:
  interval: 1
  capture_on_alert: true
