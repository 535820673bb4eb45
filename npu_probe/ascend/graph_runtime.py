"""Where torch_npu keeps what a recording of its device graphs has to follow."""

import sys
from collections.abc import Callable
from types import ModuleType

from npu_probe.ascend.imports import AfterImport

_GRAPHS = "torch_npu.npu.graphs"

# Globals of that module, through which its public functions open and close an updatable task group.
TASK_GROUP = ("_graph_task_group_begin", "_graph_task_group_end")
TASK_UPDATE = ("_graph_task_update_begin", "_graph_task_update_end")
# These capture graphs for `torch.compile`, and manage the graphs' memory themselves.
COMPILERS = ("torch_npu.npu._graph_tree", "torch_npu.dynamo.", "torchair.", "npugraph_ex.")
WARM_UP = ("torch_npu.npu._graph_tree", "NPUWarmupNode")  # its `run` runs a graph eagerly, in that memory


def when_graphs_load(action: Callable[[ModuleType], None]) -> Callable[[], None]:
    """Passes on the module that defines NPUGraph, now or once it is imported. Returns what cancels the wait."""
    finder = AfterImport(_GRAPHS, lambda: action(sys.modules[_GRAPHS]))
    if _GRAPHS in sys.modules:
        action(sys.modules[_GRAPHS])
    else:
        sys.meta_path.insert(0, finder)
    return finder.cancel


def opens_task_groups(mode: object) -> bool:
    """Whether this is the dispatch mode of `auto_dispatch_capture`."""
    return isinstance(mode, getattr(sys.modules.get(_GRAPHS), "_GraphDispatchMode", ()))
