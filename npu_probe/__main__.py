"""`python -m npu_probe` is `npu-probe`."""

from npu_probe.cli import main

main(prog_name="npu-probe")
