"""The collectives that torch_npu starts on its HCCL backend directly, and not through c10d's operators.

torch_npu 2.9 passes them by the dispatcher. 2.13 wraps most in operators of its own, whose schemas name neither a
write nor a process group. Both call these methods from Python.
"""

import sys
from collections.abc import Callable
from typing import Any

from npu_probe.ascend.imports import when_imported

Arguments = dict[str, Any]
TRANSFERS = ("batch_isend_irecv",)  # the ranks of the group need not all take part


def _reduce_scatter(output: Any, input: Any, input_split_sizes: Any = (), opts: Any = None) -> Arguments:
    reduction = "sum" if opts is None else opts.reduceOp.op.name.lower()
    return {"output": output, "input": input, "input_split_sizes": [*input_split_sizes], "reduce_op": reduction}


def _all_gather(output: Any, input: Any, output_split_sizes: Any = (), opts: Any = None) -> Arguments:
    return {"output": output, "input": input, "output_split_sizes": [*output_split_sizes]}


def _all_to_all(output: Any, input: Any, send_count_matrix: Any, opts: Any = None) -> Arguments:
    return {"output": output, "input": input, "send_count_matrix": [*send_count_matrix]}


def _gather(output_tensors: Any, input_tensors: Any, opts: Any = None) -> Arguments:
    return {"output": output_tensors, "input": input_tensors}


def _transfers(kinds: list[str], tensors: list[Any], peers: list[int]) -> Arguments:
    received, sent = (
        [t for t, each in zip(tensors, kinds, strict=True) if each == kind] for kind in ("irecv", "isend")
    )
    return {"output": received, "input": sent, "kinds": kinds, "peers": peers}


# From each method's own arguments to those of its record, of which it writes `output`.
METHODS: dict[str, Callable[..., Arguments]] = {
    "reduce_scatter_tensor_uneven": _reduce_scatter,
    "all_gather_into_tensor_uneven": _all_gather,
    "alltoallvc": _all_to_all,
    "gather": _gather,
    "allgather": _gather,  # it stands in for `gather` where HCCL has none
    "batch_isend_irecv": _transfers,
}


def when_backend_loads(action: Callable[[type], None]) -> Callable[[], None]:
    """Passes on the backend's class, now or once torch_npu is imported. Returns what cancels the wait."""

    def find() -> None:
        bindings = getattr(sys.modules.get("torch_npu._C"), "_distributed_c10d", None)
        if (backend := getattr(bindings, "ProcessGroupHCCL", None)) is not None:
            action(backend)

    return when_imported("torch_npu", find)
