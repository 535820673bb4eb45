"""Runs the Triton kernel on CPU tensors, in Triton's interpreter, and checks every address that it touches.

It needs Triton on the path and TRITON_INTERPRET=1 from the start of the process, as `test_triton.py` arranges.
"""

import contextlib
import functools
import os

import numpy as np
import pytest
import torch

from npu_probe.summary import fused, layout
from npu_probe.summary.constants import constants_for

IS_ON = os.environ.get("TRITON_INTERPRET") == "1"
TUNINGS = {"triton-gpu": fused.GPU, "triton-ascend": fused.ASCEND}


@functools.cache
def _interpreter():
    from triton.runtime import interpreter

    # It patches the language anew at each call of a function, which is most of its time. Once for each module will do.
    patched = set()

    def call(function, *args, **kwargs):
        if function.fn.__module__ not in patched:
            patched.add(function.fn.__module__)
            interpreter._patch_lang(function.fn)
        return function.rewrite()(*args, **kwargs)

    interpreter.InterpretedFunction.__call__ = call
    return interpreter


def _assert_within(tensors, pointers, mask):
    addresses = pointers.data[np.broadcast_to(mask.data, pointers.data.shape).astype(bool)]
    if addresses.size:
        first, last = int(addresses.min()), int(addresses.max()) + pointers.get_element_ty().primitive_bitwidth // 8
        ranges = [(t.data_ptr(), t.data_ptr() + layout.extent(t.shape, t.stride()) * t.itemsize) for t in tensors]
        assert any(start <= first and last <= stop for start, stop in ranges), "the kernel went out of bounds"


@contextlib.contextmanager
def interpreting(tuning):
    """Makes `fused` take CPU tensors, and cut its work as for one kind of device. Yields a list of the grids."""
    memory, enqueue, grids = _interpreter()._interpreter, fused.enqueue, []
    builder = _interpreter().interpreter_builder

    def checked(programs, *arguments):
        tensors = [each for each in arguments if isinstance(each, torch.Tensor)]

        def load(pointers, mask, *rest):
            _assert_within(tensors, pointers, mask)
            return type(builder).create_masked_load(builder, pointers, mask, *rest)

        def store(pointers, value, mask, *rest):
            _assert_within(tensors[1:2], pointers, mask)
            return memory.store(pointers.data, value.data, mask.data)

        grids.append(programs)
        with pytest.MonkeyPatch.context() as patch, np.errstate(all="ignore"):
            patch.setattr(builder, "create_masked_load", load)
            patch.setattr(builder, "create_masked_store", store)
            enqueue(programs, *arguments)

    with pytest.MonkeyPatch.context() as patch:
        patch.setitem(fused.TUNINGS, "cpu", tuning)
        patch.setattr(fused, "enqueue", checked)
        yield grids


def launched(tensor, box=None, rows=False):
    """The launch and its results, on any device. The test is skipped if the kernel does not take the tensor."""
    launch = fused.plan(tensor, box, rows)
    if launch is None:
        pytest.skip("the kernel leaves this tensor to torch's operators")
    out = torch.full((launch.nbytes,), 0xFF, dtype=torch.uint8, device=tensor.device)  # NaN, or -1
    launch.run(tensor, out, constants_for(tensor.device))
    return launch, out.cpu().numpy()
