"""One module for each value of `--to`, found by being here. It has `write(steps, output)`."""
