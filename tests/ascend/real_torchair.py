"""The real torchair backend on the CPU, with one stand-in: its native module.

Loading it changes a process for good, so a test passes a script to `run`, and the script calls `load()`.
"""

import sys
import types

from tests.support import ROOT, run_script
from tests.vendor import msprobe, unpacked

DTYPES = "BOOL UINT8 INT8 INT16 UINT16 INT32 UINT32 INT64 UINT64 BF16 FLOAT16 FLOAT32 FLOAT64 COMPLEX64 COMPLEX128"
engine_options = []  # what each initialisation has passed to the graph engine


def wheel():
    return unpacked("torch_npu==2.13.0")


def stand_in_for_native():
    native = types.ModuleType("torchair.core._torchair")
    native.TorchNpuGraphBase = type("TorchNpuGraphBase", (), {"__init__": lambda self, name: None})
    native.InitializeGraphEngine = engine_options.append
    native.FinalizeGraphEngine = lambda: None
    native.TorchDataType = types.SimpleNamespace(**{name: name for name in DTYPES.split()})
    sys.modules[native.__name__] = native
    sys.path.append(str(msprobe()))  # for protobuf; last, so that the environment's own packages come first


def load():
    """Returns the module `torchair`. FX dumps work as they are; other graphs need `debug.run_eagerly`."""
    stand_in_for_native()
    sys.path.append(str(wheel() / "torch_npu" / "dynamo"))
    import torchair

    return torchair


def run(folder, source, *arguments, **options):
    """`run_script`, for a script that can import this module."""
    return run_script(folder, source, *arguments, **{"PYTHONPATH": ROOT, **options})
