"""Kernels whose writes the dispatcher is not told of, on the stand-in device, where no fingerprint shows a write.

As a script it prints the verdict on a healthy and a faulty pair for each of them, with the culprits.
"""

import itertools
import json

import numpy as np
import torch
from torch import nn

import npu_probe
from tests import fake_npu
from tests.cases.workloads import Fn

LEVELS = ("mix", "L1", "L0")
_numbers = itertools.count(1)
_gain = [2.0]


def _memory(tensor):
    """What a Triton or pybind kernel is given."""
    tensor.data_ptr()
    return getattr(tensor, "host", tensor).numpy()


def _leftovers(*shape):
    """Memory from `empty`, which holds something else in each run."""
    tensor = torch.empty(shape, device="npu")
    tensor.host.numpy()[:] = np.random.default_rng(next(_numbers)).normal(size=shape)
    return tensor


def _attend(query, *, softmax_lse_flag=False, workspace=None, out):
    _memory(out[0])[:] = _memory(query) * _gain[0]
    return tuple(out)


def _scale(tensor):
    _memory(tensor)[:] *= _gain[0]


def _fill(x, result):
    _memory(result)[:] = _memory(x) * _gain[0]


def _rotate(query, key):
    _scale(key)
    return query, key


def _define():
    npu, atb, engine = (torch.library.Library(name, "FRAGMENT") for name in ("npu", "atb", "engine"))
    attention = "(Tensor query, *, bool softmax_lse_flag=False, Tensor? workspace=None, Tensor[] out)"
    for library, name, signature, kernel in (
        (npu, "npu_fused_infer_attention_score.out", f"{attention} -> (Tensor, Tensor)", _attend),
        (npu, "npu_apply_rotary_pos_emb", "(Tensor query, Tensor key) -> (Tensor, Tensor)", _rotate),
        (atb, "_npu_group_topk", "(Tensor self) -> ()", _scale),
        (engine, "fill", "(Tensor x, Tensor(a!) result) -> ()", _fill),
        (engine, "unlisted", "(Tensor x) -> ()", _scale),
    ):
        library.define(name + signature)
        library.impl(name, kernel, "CPU")
    return npu, atb, engine


def _attention_into(result, x):
    torch.ops.npu.npu_fused_infer_attention_score.out(x, workspace=_leftovers(8), out=[result, _leftovers(1)])
    return result


def out_list(_, x):
    return _attention_into(_leftovers(*x.shape), x) + 1


def out_list_of_the_caller(_, x, result):
    return _attention_into(result, x)


def updated_and_returned(_, x):
    key = x + 1
    torch.ops.npu.npu_apply_rotary_pos_emb(x + 2, key)
    return key + 1


def updated(_, x):
    scores = x + 1
    torch.ops.atb._npu_group_topk(scores)
    return scores + 1


def updated_by_an_unlisted_operator(_, x):
    scores = x + 1
    torch.ops.engine.unlisted(scores)
    return scores + 1


def declared_buffer(_, x):
    torch.ops.engine.fill(x, result := _leftovers(*x.shape))
    return result + 1


def kernel_fills(_, x):
    return kernel_fills_for_the_caller(_, x, _leftovers(*x.shape))


def kernel_fills_for_the_caller(_, x, result):
    _fill(x, result)
    return result


def kernel_fills_a_temporary(_, x):
    return kernel_fills(_, x).tanh()


def kernel_updates(_, x):
    _scale(x)
    return x


KERNELS = (
    *(out_list, out_list_of_the_caller, updated_and_returned, updated, updated_by_an_unlisted_operator),
    *(kernel_fills, kernel_fills_for_the_caller, kernel_fills_a_temporary, kernel_updates),
    declared_buffer,
)


class Net(nn.Module):
    def __init__(self, kernel):
        super().__init__()
        self.up, self.kernel, self.down = nn.Linear(16, 16), Fn(kernel), nn.Linear(16, 16)
        self._takes_buffer = "caller" in kernel.__name__

    def forward(self, x):
        buffers = [_leftovers(*x.shape)] if self._takes_buffer else []
        return self.down(self.kernel(self.up(x), *buffers))


def _record(kernel, level, gain):
    torch.manual_seed(0)
    _gain[0], folder = gain, f"run{next(_numbers)}"
    model, x = Net(kernel).to("npu"), torch.randn(8, 16).to("npu")
    with npu_probe.capture(model, folder, level=level), torch.no_grad():
        model(x)
    return folder


def main():
    fake_npu.install()
    _libraries, outcomes = _define(), {}
    for kernel, level in itertools.product(KERNELS, LEVELS):
        reference, healthy, faulty = (_record(kernel, level, gain) for gain in (2.0, 2.0, 3.0))
        culprits = [(each.module, each.op) for each in npu_probe.compare(faulty, reference).culprits]
        outcomes[f"{kernel.__name__} {level}"] = npu_probe.compare(healthy, reference).verdict, culprits
    print(json.dumps(outcomes))


if __name__ == "__main__":
    main()
