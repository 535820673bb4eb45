"""The dtype that a model computes in. Under autocast or with fp32 masters, no recorded quantity shows it."""

import contextlib
from collections import Counter
from collections.abc import Callable, Iterable
from typing import Any

import torch

from npu_probe.monitoring.adapters.base import Adapter
from npu_probe.recording.shims import internals
from npu_probe.recording.shims.patches import wrap

_HALVES = (torch.bfloat16, torch.float16)
_LEAST_SHARE = 0.1  # below this, it is a lone downcast


class Precision:
    def __init__(self) -> None:
        self.dtype: str | None = None  # stays None for float32 and finer

    def learn(self, adapter: Adapter, undo: contextlib.ExitStack) -> None:
        """From the parameters, and from the autograd graphs that run until `undo`."""

        def look(run_backward: Callable[..., Any], *args: Any, **kwargs: Any) -> Any:
            if self.dtype is None and args:
                self._count(internals.dtypes_in_graph(args[0]))
            return run_backward(*args, **kwargs)

        self._count(each.dtype for _, module in adapter.modules() for each in module.parameters(recurse=False))
        wrap(*internals.ENGINE_ENTRY, look, undo)

    def _count(self, dtypes: Iterable[torch.dtype]) -> None:
        counts = Counter(dtype for dtype in dtypes if dtype.is_floating_point)
        found = (str(dtype) for dtype in _HALVES if counts[dtype] > _LEAST_SHARE * counts.total())
        self.dtype = next(found, "").removeprefix("torch.") or None
