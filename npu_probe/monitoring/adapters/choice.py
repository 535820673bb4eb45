"""Picks the adapter for a model and its optimizer."""

from collections.abc import Sequence
from typing import Any

from torch import nn

from npu_probe.monitoring.adapters.base import Adapter
from npu_probe.monitoring.adapters.deepspeed import DeepSpeedAdapter
from npu_probe.monitoring.adapters.megatron import MegatronAdapter
from npu_probe.monitoring.adapters.plain import PlainAdapter

FRAMEWORKS: tuple[type[Adapter], ...] = (DeepSpeedAdapter, MegatronAdapter)


def adapter_for(models: Sequence[nn.Module], optimizer: Any) -> Adapter:
    for framework in FRAMEWORKS:
        if (adapter := framework.claim(models, optimizer)) is not None:
            return adapter
    return PlainAdapter.claim(models, optimizer)
