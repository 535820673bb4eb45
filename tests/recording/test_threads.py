"""Threads that call a model at once, end its steps, and close its probe. Also calls that raise."""

import copy
import random
import sys
import threading
from collections import Counter
from concurrent.futures import ThreadPoolExecutor

import pytest
import torch
from torch import nn
from torch.utils.checkpoint import checkpoint

import npu_probe
from tests.cases.workloads import Fn
from tests.support import find, needs_graph_taps, run_script


@pytest.fixture
def eager_switching():
    interval = sys.getswitchinterval()
    sys.setswitchinterval(1e-5)
    yield
    sys.setswitchinterval(interval)


def modes():
    return torch._C._len_torch_dispatch_stack()


def in_thread(function):
    with ThreadPoolExecutor(1) as pool:
        return pool.submit(function).result()


def census(dump):
    """Checks that each record is whole, and counts them by what does not depend on timing."""
    assert dump.complete, dump.warnings
    counts = Counter()
    for call in dump.records():
        values = (*call.inputs, *call.outputs)
        assert not [value for value in values if value.status == "missing"], call
        assert not [value for value in values if value.status == "measured" and value.fingerprint is None], call
        if call.kind == "module":
            assert all(value.norm is not None for value in values), call
        if call.op != "aten.detach.default":  # autograd steals or copies a gradient as references allow
            counts[call.module, call.op, call.phase, call.flags, len(call.inputs), len(call.outputs)] += 1
    return counts


@pytest.mark.parametrize("seed", range(6))
@pytest.mark.slow
def test_threads_steps_and_backward_passes_lose_no_record(seed, tmp_path, eager_switching):
    choose = random.Random(seed).choice
    level, step_on = ("mix", "L0")[seed % 2], ("manual", "forward", "optimizer")[seed % 3]
    net = nn.Sequential(nn.Linear(8, 8), nn.Tanh(), nn.Linear(8, 2))
    shared = Fn(lambda s, x, again: checkpoint(s.net, x, use_reentrant=True) if again else s.net(x), net=net)
    plans = [[choose(("infer", "train", "recompute", "step")) for _ in range(30)] for _ in range(4)]

    def run(folder, workers):
        # Each thread trains a copy of its own, and all infer with one.
        models = [copy.deepcopy(shared) for _ in plans]
        optimizers = [torch.optim.SGD(each.parameters(), 0.1) for each in models]

        def work(model, optimizer, plan):
            for action in plan:
                x = torch.ones(4, 8, requires_grad=True)
                if action == "step":
                    probe.step()
                elif action == "infer":
                    with torch.no_grad():
                        shared(x, False)
                else:
                    model(x, action == "recompute").sum().backward()
                    optimizer.step()
                    optimizer.zero_grad()

        options = {"level": level, "step_on": step_on, "task": "tensor"}
        with npu_probe.capture([shared, *models], folder, **options) as probe, ThreadPoolExecutor(workers) as pool:
            list(pool.map(work, models, optimizers, plans))
        return census(npu_probe.load(folder))

    assert run(tmp_path / "together", 4) == run(tmp_path / "in_turn", 1)


def test_calls_that_overlap_share_a_step_and_have_roots_of_their_own(record):
    barrier = threading.Barrier(3)
    model = Fn(lambda _, x: (barrier.wait(60), x.sin())[1])

    def run():
        with ThreadPoolExecutor(3) as pool:
            for _ in range(2):
                list(pool.map(model, torch.eye(3)))

    dump = record(model, run, step_on="forward")
    calls = find(dump, "sin")
    assert sorted((call.step, call.parent.root) for call in calls) == [(s, r) for s in range(2) for r in range(3)]


@pytest.mark.parametrize("ending", ["close", "step"])
def test_a_call_that_recording_does_not_outlast_makes_the_dump_incomplete(ending, tmp_path):
    model = Fn(lambda _, x: (x.sin(), in_thread(getattr(probe, ending)), x.cos())[2])
    with npu_probe.capture(model, tmp_path, steps=0) as probe:
        model(torch.ones(2))
    dump = npu_probe.load(tmp_path)
    assert not dump.complete and "another thread" in dump.warnings[0]
    assert [call.op for call in find(dump)][-1] == "aten.sin.default" and not modes()


@pytest.mark.parametrize("then", ["call", "call in inference mode", "close"])
def test_closing_from_another_thread_leaves_nothing_behind(then, tmp_path):
    model, x, before = nn.Linear(2, 2), torch.ones(2), (nn.Module.__call__, torch.inference_mode.__exit__)
    probe = npu_probe.capture(model, tmp_path)
    model(x)
    in_thread(probe.close)
    with torch.inference_mode("inference" in then):
        probe.close() if then == "close" else model(x)
    assert (x + 1).tolist() == [2, 2] and not modes()
    assert (nn.Module.__call__, torch.inference_mode.__exit__) == before
    assert npu_probe.load(tmp_path).complete


@pytest.mark.parametrize("level", ["L0", "L1"])
def test_a_backward_pass_that_raises_is_marked(level, record):
    def fail(_):
        raise KeyError

    def forward(s, x):
        hidden = s.first(x)
        hidden.register_hook(fail)
        return s.second(hidden)

    def run():
        with pytest.raises(KeyError):
            model(torch.ones(2)).sum().backward()

    model = Fn(forward, first=nn.Linear(2, 2), second=nn.Linear(2, 2))
    dump = record(model, run, level=level)
    assert "backward pass in step 0 raised KeyError" in dump.warnings[0]
    flags = {call.module: call.flags for call in find(dump, kind="module", phase="backward")}
    assert level == "L1" or flags == {"second": (), "": ("raised",)}


def test_an_update_that_raises_is_marked(record):
    model = nn.Linear(2, 2)
    optimizer = torch.optim.SGD(model.parameters(), 0.1)

    def run():
        model(torch.ones(2)).sum().backward()
        for closure in (lambda: 1 / 0, None, lambda: 1 / 0):
            try:
                optimizer.step(closure)
            except ZeroDivisionError:
                continue

    updates = find(record(model, run, level="L0"), "SGD")
    assert [(call.flags, len(call.outputs)) for call in updates] == [(("raised",), 0), ((), 2), (("raised",), 0)]


@pytest.mark.slow
@needs_graph_taps
def test_a_compiled_model_serves_threads(tmp_path, eager_switching):
    model = Fn(lambda s, x: s.net(x), net=nn.Sequential(nn.Linear(8, 8), nn.Tanh())).requires_grad_(False)
    compiled = torch.compile(model, backend="npu_probe", options={"inner": "aot_eager", "dump_path": tmp_path})
    compiled(torch.ones(8))
    with ThreadPoolExecutor(4) as pool:
        list(pool.map(lambda _: compiled(torch.ones(8)), range(249)))
    npu_probe.flush()
    assert set(census(npu_probe.load(tmp_path)).values()) <= {250, 500}  # a Linear of a vector has two views
    torch._dynamo.reset()


@pytest.mark.slow
def test_passes_of_two_threads_are_told_apart_on_the_device_thread(tmp_path):
    pytest.importorskip("tests.fake_npu")
    source = """
    import threading, torch, npu_probe
    from torch import nn
    from tests import fake_npu

    fake_npu.install()
    models = [nn.Sequential(nn.Linear(4, 4), act()).to("npu") for act in (nn.Tanh, nn.Sigmoid)]
    x, barrier = torch.ones(4, 4).to("npu"), threading.Barrier(2)

    def train(model):
        for _ in range(20):
            loss = model(x).sum()
            barrier.wait(60)
            loss.backward()

    with npu_probe.capture(models, "dump"):
        threads = [threading.Thread(target=train, args=[model]) for model in models]
        [thread.start() for thread in threads], [thread.join() for thread in threads]
    calls = [call for call in npu_probe.load("dump").records() if call.op.endswith("_backward.default")]
    assert len(calls) == 40 and all(call.parent.op.lower() in call.op for call in calls)
    """
    run_script(tmp_path, source)


@pytest.mark.slow
def test_a_threaded_server_under_the_variable(tmp_path):
    source = """
    import torch
    from concurrent.futures import ThreadPoolExecutor

    model = torch.nn.Sequential(torch.nn.Linear(64, 64), torch.nn.GELU()).requires_grad_(False)
    with ThreadPoolExecutor(4) as pool:
        list(pool.map(lambda number: model(torch.full((64, 64), float(number))), range(500)))
    """
    run_script(tmp_path, source, NPU_PROBE="dump")
    dump = npu_probe.load(tmp_path / "dump")
    assert {count for (_, op, *_), count in census(dump).items() if "full" not in op} == {500}
    assert len(dump.steps) >= 5
