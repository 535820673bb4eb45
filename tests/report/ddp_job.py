"""Records a step of DDP with clipping, in which the second rank makes NaN. Usage: ddp_job.py FOLDER"""

import sys
from datetime import timedelta
from pathlib import Path

import torch
import torch.distributed as dist
from torch import nn

import npu_probe
from tests.report.support import model_of

dist.init_process_group("gloo", timeout=timedelta(seconds=60))
model = nn.parallel.DistributedDataParallel(model_of(torch.sqrt if dist.get_rank() else torch.tanh))
optimizer = torch.optim.SGD(model.parameters(), 0.1)
with npu_probe.capture(model, Path(sys.argv[1]) / "ddp"):
    model(torch.randn(4, 8)).sum().backward()
    nn.utils.clip_grad_norm_(model.parameters(), 1.0)
    optimizer.step()
dist.barrier()
dist.destroy_process_group()
