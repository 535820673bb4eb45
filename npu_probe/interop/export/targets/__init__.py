"""One module for each value of `--to`, found by being here.

It has `write(steps, output)` if it takes captures, and `write_metrics(steps, output)` if it takes monitored runs.
"""
