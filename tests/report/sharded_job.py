"""Monitors FSDP2 on two ranks that see the same data. Usage: sharded_job.py FOLDER"""

import sys
from datetime import timedelta
from pathlib import Path

import torch
import torch.distributed as dist
from torch.distributed.device_mesh import init_device_mesh
from torch.distributed.fsdp import fully_shard

import npu_probe
from tests.monitoring.training import mlp, train

dist.init_process_group("gloo", timeout=timedelta(seconds=60))
fully_shard(model := mlp(), mesh=init_device_mesh("cpu", (2,)))
optimizer = torch.optim.AdamW(model.parameters())
with npu_probe.monitor(model, optimizer, Path(sys.argv[1]) / "fsdp", modules="2"):
    train(model, optimizer)
dist.barrier()
dist.destroy_process_group()
