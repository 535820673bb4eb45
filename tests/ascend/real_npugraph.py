"""torch_npu's real Python `NPUGraph` and `graph`, over stand-ins for its native code.

It alters the process for good, so use it in a subprocess:

    graphs = load(wheel, MyNativeGraph)  # wheel: tests.vendor.unpacked("torch_npu==2.13.0")
    with torch.npu.graph(torch.npu.NPUGraph()): ...

Call order and `debug_dump`'s post-processing are the vendor's. Recording and replay are the given class's.
"""

import contextlib
import importlib
import importlib.util
import sys
from pathlib import Path
from types import ModuleType, SimpleNamespace

import torch

_UNUSED_NATIVE_CALLS = (
    *(f"_graph_task_{kind}_{edge}" for kind in ("group", "update") for edge in ("begin", "end")),
    "_super_kernel_scope_begin",
    "_super_kernel_scope_end",
    "_graph_pool_handle",
)


class NativeGraph:
    """Stands in for `torch_npu._C._NPUGraph`. Subclass it to record and replay."""

    capturing = None  # the graph that is being captured
    captured = False
    trace = "[]"  # what `debug_dump` writes

    def capture_begin(self, pool=None, capture_error_mode="global", report_shape=False):
        NativeGraph.capturing = self

    def capture_end(self):
        NativeGraph.capturing, self.captured = None, True

    def replay(self):
        if not self.captured:
            raise RuntimeError("Called NPUGraph::replay without a preceding successful capture.")

    def reset(self):
        self.captured = False

    def debug_dump(self, debug_path):
        if self.captured:
            Path(debug_path).write_text(self.trace)


class Stream:
    stream_id = 0


def _do_nothing(*args, **kwargs):
    return None


def _module(name, folder=None, **attributes):
    module = sys.modules[name] = ModuleType(name)
    if folder is not None:
        module.__path__ = [str(folder)]
    vars(module).update(attributes)
    parent, _, child = name.rpartition(".")
    if parent:
        setattr(sys.modules[parent], child, module)
    return module


class _Importer:
    """Makes `import torch_npu` go through the import system, as it does for a user."""

    def __init__(self, wheel, native_graph, npu_functions):
        self.root = Path(wheel) / "torch_npu"
        self.native_graph = native_graph
        self.npu_functions = npu_functions

    def find_spec(self, name, path=None, target=None):
        return importlib.util.spec_from_loader(name, self, is_package=True) if name == "torch_npu" else None

    def create_module(self, spec):
        return None

    def exec_module(self, package):
        package.__path__ = [str(self.root)]
        _module(
            "torch_npu._C",
            _NPUGraph=self.native_graph,
            _NPUStreamBase=Stream,
            _weak_ref_tensor=lambda tensor: tensor,
            _npu_isCurrentStreamCapturing=lambda: NativeGraph.capturing is not None,
            **dict.fromkeys(_UNUSED_NATIVE_CALLS, _do_nothing),
        )
        _module("torch_npu.utils", self.root / "utils")
        _module("torch_npu.utils._error_code", ErrCode=SimpleNamespace(PARAM="PARAM"), pta_error=str)
        functions = {
            "Stream": Stream,
            "stream": lambda stream: contextlib.nullcontext(),
            "current_device": lambda: 0,
            "is_available": lambda: False,
            **dict.fromkeys(("synchronize", "empty_cache", "host_empty_cache"), _do_nothing),
            **self.npu_functions,
        }
        npu = _module("torch_npu.npu", self.root / "npu", **functions)
        _module("torch_npu.npu.utils", _dummy_type=lambda name: type(name, (), {}), _is_gte_cann_version=_do_nothing)
        if not hasattr(torch, "npu"):  # the fake device has one already
            torch.npu = npu
        graphs = importlib.import_module("torch_npu.npu.graphs")
        public = {name: getattr(graphs, name) for name in graphs.__all__}
        vars(npu).update(public)
        for name, value in {**functions, **public}.items():
            if not hasattr(torch.npu, name):
                setattr(torch.npu, name, value)


def make_importable(wheel, native_graph=NativeGraph, **npu_functions):
    """After this, `import torch_npu` loads the real graphs.py. Keywords replace or add members of `torch.npu`."""
    sys.meta_path.append(_Importer(wheel, native_graph, npu_functions))


def load(wheel, native_graph=NativeGraph, **npu_functions):
    """Import it now. Returns the module `torch_npu.npu.graphs`."""
    make_importable(wheel, native_graph, **npu_functions)
    return importlib.import_module("torch_npu").npu.graphs
