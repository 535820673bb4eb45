"""The short path in C against the Python that defines it."""

import gc
import sys
import threading
from collections import Counter

import numpy as np
import pytest
import torch
from torch import nn

import npu_probe
from npu_probe import short_path
from tests.cases.workloads import SLOW, WORKLOADS, Fn, mlp, train

pytestmark = [
    pytest.mark.skipif(not short_path.AVAILABLE, reason="the short path was not built"),
    pytest.mark.filterwarnings("ignore"),
]
SETTINGS = [{"level": "L0"}, {"level": "mix"}, {"level": "mix", "task": "tensor"}]


def lines_of(run):
    """All that the dump says, ids included, but for what `empty` happened to hold."""

    def value_line(value):
        line = value.content.line
        return (line.id, line.status) if line.status in ("uninitialised", "unverified") else line

    return [warning.replace(str(run.path), "") for warning in run.warnings], [
        (record.line, record.origin, [value_line(value) for value in (*record.inputs, *record.outputs)])
        for record in run.records()
    ]


def assert_same_dumps(record, make, **options):
    dumps = []
    for enabled in (False, True):
        short_path._short_path.enable(enabled)
        try:
            dumps.append(lines_of(record(*make(), **options)))
        finally:
            short_path._short_path.enable(True)
    assert dumps[0][0] == dumps[1][0]
    for in_python, in_c in zip(dumps[0][1], dumps[1][1], strict=True):
        assert in_c == in_python


@pytest.mark.parametrize("name", [name for name in WORKLOADS if name not in SLOW | {"state_dict_save"}])
@pytest.mark.slow
def test_every_workload_gives_the_same_dump(name, record):
    WORKLOADS[name]()[1]()  # what torch works out only once
    for options in SETTINGS:
        assert_same_dumps(record, WORKLOADS[name], **options)


def awkward(module, x):
    """Unseen writes to a value, to the base of a view and to a constant, and arguments that JSON cannot hold."""
    y = module.fc(x).detach()
    turned, part, raw = y.t(), y[:1], y.numpy()
    raw[0, 0] = 7
    module.scale.numpy()[...] += 1
    freed = torch.ones(8)[4:]
    freed.untyped_storage().resize_(0)
    module.ignore(freed, 2**70, [1, 2.0], (), [x, None], np.ones(2), {"a": x}, rate=float("nan"), text="\udc80")
    with pytest.raises(RuntimeError):
        x @ x[:1]
    huge = torch.full([4], 1.7e308, dtype=torch.float64)
    return turned * 2, part * module.scale, y.clamp(max=float("inf")), huge + 0, torch._neg_view(y) + 1, x[:0] + 1


def awkward_run():
    torch.manual_seed(0)
    model = Fn(awkward, fc=nn.Linear(4, 4), ignore=Fn(lambda *_, **__: None))
    model.register_buffer("scale", torch.ones(4))
    model.ignore.forward = lambda *_, **__: None
    model.ignore.rate, model.ignore.limit = 1, float("inf")
    x = torch.randn(3, 4)
    return model, lambda: [model(x) for _ in range(3)]


@pytest.mark.parametrize("level", ["L0", "L1", "mix"])
@pytest.mark.parametrize(
    "options",
    [
        {},
        {"task": "tensor"},
        {"task": "structure"},
        {"tensors": ["fc"]},
        {"exclude": ["fc", "mul"]},
        {"max_tensor_bytes": 20},
        {"step_on": "forward"},
        {"step_on": "manual", "token_range": [1, 1]},
        {"phases": ["backward"]},
        {"on_nonfinite": "warn"},
    ],
    ids=str,
)
def test_awkward_calls_give_the_same_dump(level, options, record):
    assert_same_dumps(record, awkward_run, level=level, **options)


def test_a_plain_operator_runs_two_python_functions_of_ours_at_most(tmp_path):
    """The mode's handler, and the claim of its autograd node."""
    calls = Counter()
    gc.collect()  # or what earlier captures left might be finalised meanwhile

    def count(frame, event, _):
        if event == "call" and frame.f_globals["__name__"].startswith("npu_probe"):
            calls[frame.f_code.co_name] += 1

    def forward(module, x):
        for turn in range(11):
            sys.setprofile(count if turn else None)  # the first turn meets each operator and line
            x = (x @ module.weight.t()).view(-1, 4).pow(0.5)
        sys.setprofile(None)

    model = Fn(forward, weight=nn.Parameter(torch.ones(4, 4)))
    with npu_probe.capture(model, tmp_path):
        model(torch.ones(2, 4))
    assert calls == {"__torch_dispatch__": 40, "claim_new_nodes": 40}


@pytest.mark.parametrize("options", SETTINGS, ids=str)
@pytest.mark.slow
def test_no_reference_is_leaked_or_lost(options, tmp_path):
    constants = (None, True, False, "forward", "activation", "parameter", "cpu", torch.float32)

    def census(folder, steps):
        trained, (model, run) = mlp(), awkward_run()
        with npu_probe.capture([model, trained], tmp_path / folder, **options) as probe:
            for _ in range(steps):
                run(), train(trained), probe.step()
        del trained, model, run, probe
        gc.collect()
        getattr(sys, "_clear_internal_caches", sys._clear_type_cache)()  # it holds on to names
        return np.array([sys.getallocatedblocks(), *map(sys.getrefcount, constants)])

    census("warm", 20)
    before, after = census("short", 1), census("long", 200)
    blocks, *references = after - before
    assert max(blocks, *map(abs, references)) < 500, after - before  # each line of the C runs 600 times or more


def test_threads_that_share_tensors_and_are_switched_often(tmp_path):
    """The C must own what it holds across any call, during which another thread may replace it."""
    model, x, interval = mlp(), torch.randn(4, 16), sys.getswitchinterval()
    sys.setswitchinterval(1e-6)
    try:
        with npu_probe.capture(model, tmp_path, step_on="manual") as probe:
            threads = [threading.Thread(target=lambda: [model(x) for _ in range(50)]) for _ in range(3)]
            for thread in threads:
                thread.start()
            while any(thread.is_alive() for thread in threads):
                probe.step()
                threads[0].join(0.001)
    finally:
        sys.setswitchinterval(interval)
    run = npu_probe.load(tmp_path)
    records = list(run.records())
    assert run.complete and sum(each.kind == "module" and not each.module for each in records) == 150
    assert all(value.status != "missing" for each in records for value in (*each.inputs, *each.outputs))
