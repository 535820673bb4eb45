# The GE graph's text, and its tensors in the first two runs of each graph, from a script that is not edited:
# npu-probe run -c configs/torchair.yaml -o runs/ge -- python infer.py
level: L0
steps: 0-1
torchair:
  dump: ge
  dump_token: 0-1
  # With fusion off, more GE operators have a counterpart in the FX graph. The path starts at the working directory.
  # fusion_switch_file: configs/vendor/fusion_off.json
