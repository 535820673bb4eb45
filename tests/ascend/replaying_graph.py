"""A native graph for the fake device that records operators and replays them, under the real Python NPUGraph.

As on a device, a capture computes nothing: results hold garbage, and writes do not happen. Any wait for the device,
on any thread, fails. So does a second operator in a task group. A replay holds its stream until each
ExternalEvent that it waits for has been recorded.
"""

import torch
from torch.utils._pytree import tree_leaves, tree_map_only

from tests import fake_npu
from tests.ascend import real_npugraph

log = fake_npu.log
task_groups = []  # the operators launched inside each group, or each update of one
_group_start = []


def _tensors(nest):
    return [leaf for leaf in tree_leaves(nest) if isinstance(leaf, torch.Tensor)]


def _written(func, args, kwargs):
    info = torch._C._SchemaInfo(func._schema)
    given = dict(zip((argument.name for argument in func._schema.arguments), args, strict=False)) | kwargs
    return _tensors([value for name, value in given.items() if info.is_mutable(name)])


class ReplayingGraph(real_npugraph.NativeGraph):
    fails_to_end = False

    def capture_begin(self, **options):
        super().capture_begin(**options)
        self.tasks = []
        self.waits = log.captured_waits = []
        log.capturing, log.intercept = True, self._record

    def capture_end(self):
        super().capture_end()
        log.capturing, log.intercept = False, None
        if self.fails_to_end:
            self.captured = False
            raise RuntimeError("the capture was invalidated")

    def _record(self, func, args, kwargs):
        if torch.Tag.inplace_view in func.tags or "empty" in str(func):
            return func(*args, **kwargs)
        before = [(tensor, tensor.clone()) for tensor in _written(func, args, kwargs)]
        result = func(*args, **kwargs)
        for tensor, content in before:
            tensor.data.copy_(content)
        given = _tensors((args, kwargs))
        fresh = [not any(torch._C._is_alias_of(tensor, other) for other in given) for tensor in _tensors(result)]
        if not (before or any(fresh)):  # a view
            return result
        for tensor, is_fresh in zip(_tensors(result), fresh, strict=True):
            if is_fresh:
                tensor.data.fill_(float("nan") if tensor.is_floating_point() else 0)
        self.tasks.append((func, *tree_map_only(torch.Tensor, lambda t: t.data, (args, kwargs, result)), fresh))
        return result

    def replay(self):
        super().replay()
        stream = torch.npu.current_stream()
        for event in self.waits:
            stream.hold_for(event)
        if not stream.enqueue("a graph"):
            return
        with torch.utils._python_dispatch._disable_current_modes(), torch.no_grad():
            for func, args, kwargs, result, fresh in self.tasks:
                for kept, new, is_fresh in zip(_tensors(result), _tensors(func(*args, **kwargs)), fresh, strict=True):
                    if is_fresh:
                        kept.copy_(new)


def _begin_group(stream, *_):
    log.updating.append(stream)
    _group_start.append(len(log.launches))


def _end_group(*_):
    log.updating.pop()
    task_groups.append(log.launches[_group_start.pop() :])
    if len(task_groups[-1]) != 1:
        raise RuntimeError(f"a task group takes one operator, not {task_groups[-1]}")


def install(wheel, **npu_functions):
    """Returns the module `torch_npu.npu.graphs`. It changes the process for good."""
    fake_npu.install()
    functions = {
        name: getattr(torch.npu, name) for name in ("ExternalEvent", "Stream", "current_stream")
    } | npu_functions
    graphs = real_npugraph.load(wheel, ReplayingGraph, **functions)
    graphs._graph_task_group_begin = graphs._graph_task_update_begin = _begin_group
    graphs._graph_task_group_end = graphs._graph_task_update_end = _end_group
    return graphs
