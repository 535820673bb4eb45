"""Checks that hold on any device with graphs: a real NPU, a CUDA device, or the stand-in."""

import contextlib
import threading

import torch
from torch import nn

import npu_probe
from tests.support import find, only


class Net(nn.Module):
    """Some of its tensors are small enough to be copied whole, and others are reduced on the device."""

    def __init__(self):
        super().__init__()
        self.up, self.act, self.down = nn.Linear(16, 160), nn.ReLU(), nn.Linear(160, 4)

    def forward(self, x):
        return self.down(self.act(self.up(x).mul_(2)))


def make(kind):
    """Small whole numbers, so that every device computes the same bits."""
    torch.manual_seed(0)
    model = Net()
    for parameter in model.parameters():
        parameter.data = torch.randint(-2, 3, parameter.shape).float()
    return model.to(kind), [torch.randint(-2, 3, (64, 16)).float().to(kind) for _ in range(3)]


def graph_of(kind, function, **options):
    runtime = getattr(torch, kind)
    graph = runtime.NPUGraph() if kind == "npu" else runtime.CUDAGraph()
    with runtime.graph(graph, **options):
        result = function()
    return graph, result


@contextlib.contextmanager
def paused(probe):
    probe.pause()
    yield
    probe.resume()


def outline(run):
    def ports(values):
        return [(value.shape, value.fingerprint, value.producer, value.unseen_write) for value in values]

    return [
        (r.step, r.name, r.source, r.line.call, r.parent and r.parent.name, ports(r.outputs))
        for r in run.records()
        if r.line.call is not None and "aten.t." not in r.op
    ]


def assert_same(replayed, eager):
    assert replayed.complete and not replayed.warnings, replayed.warnings
    for mine, theirs in zip(outline(replayed), outline(eager), strict=True):
        assert mine == theirs, (mine, theirs)
    assert npu_probe.compare(replayed, eager).verdict == "identical"


def eager_is_unchanged_and_equals_the_cpu(kind, folder, log=None):
    def step(device, dump_path=None):
        model, (x, *_) = make(device)
        optimizer = torch.optim.SGD(model.parameters(), lr=0.5, foreach=False)
        if log is not None:
            log.clear()
        with npu_probe.capture(model, dump_path) if dump_path else contextlib.nullcontext():
            model(x).sum().backward()
            optimizer.step()
        assert log is None or not log.blocking_on(threading.current_thread())
        return [parameter.detach().cpu() for parameter in model.parameters()]

    assert all(map(torch.equal, step(kind), step(kind, folder / "device")))
    step("cpu", folder / "cpu")
    device, cpu = (find(npu_probe.load(folder / name), kind="module") for name in ("device", "cpu"))
    assert {record.phase for record in device} == {"forward", "backward", "optimizer"}
    for mine, theirs in zip(device, cpu, strict=True):
        assert all(value.fingerprint for value in mine.outputs)
        assert [value.fingerprint for value in mine.outputs] == [value.fingerprint for value in theirs.outputs]


@torch.no_grad()
def three_replays_equal_three_eager_calls(kind, folder, log=None):
    for number, options in enumerate([{"task": "tensor", "queue_bytes": 65536}, {"level": "L0"}, {"level": "L1"}]):
        dumps, results = [], []
        for replays in (True, False):
            model, inputs = make(kind)
            static = torch.zeros_like(inputs[0])

            def forward(model=model, static=static):
                return model(static)

            forward()  # libraries start up outside the capture
            dumps.append(folder / f"{number}{replays}")
            with npu_probe.capture(model, dumps[-1], **options) as probe:
                graph, output = graph_of(kind, forward) if replays else (None, None)
                if log is not None:
                    log.clear()
                for index, x in enumerate(inputs):  # two replays in one step, then one with other weights
                    if index == 2:
                        probe.step()
                        model.down.weight.mul_(2)
                    static.copy_(x)
                    results.append((graph.replay() or output if replays else forward()).neg())
                assert log is None or not log.blocking_on(threading.current_thread())
        assert all(torch.equal(a.cpu(), b.cpu()) for a, b in zip(results[:3], results[3:], strict=True))
        replayed, eager = map(npu_probe.load, dumps)
        assert_same(replayed, eager)
        records = list(replayed.records())
        assert all(("replayed" in record.flags) == (record.line.call is not None) for record in records)
        assert len({record.line.id for record in records}) == len(records)
        last = find(replayed, module="down", kind="op" if options.get("level") == "L1" else "module")
        assert len({record.outputs[0].fingerprint for record in last if "aten.t." not in record.op}) == 3
        if "task" in options:
            assert all(torch.equal(r.outputs[0].tensor(), -y.cpu()) for r, y in zip(last, results[:3], strict=True))
            assert only(replayed, "addmm", module="up", step=1).inputs[1].producer == "aten.copy_.default:forward"
            assert only(replayed, "neg", step=1).inputs[0].producer == "down:aten.addmm.default:forward"


def replayed_tokens_are_compared_with_one_pass(kind, folder, log=None):
    torch.manual_seed(0)
    model, ids = nn.Sequential(nn.Embedding(50, 32), nn.Linear(32, 32), nn.Linear(32, 50)), torch.randint(50, (1, 5))
    model[1].register_forward_hook(lambda module, given, result: result * module.factor)
    model[1].factor = torch.ones(1)
    with npu_probe.capture(model, folder / "whole", task="tokens"), torch.no_grad():
        model(ids)
    model, static = model.to(kind), ids[:, :1].to(kind)
    for factor in (1.0, 1.01):
        model[1].factor = torch.ones(1).to(kind)
        model(static)  # libraries start up outside the capture
        with npu_probe.capture(model, folder / str(factor), task="tokens", step_on="forward"), torch.no_grad():
            graph, _ = graph_of(kind, lambda: model(static))
            for position in range(5):
                static.copy_(ids[:, position : position + 1])
                model[1].factor.fill_(factor if position == 3 else 1.0)
                graph.replay()
    result = npu_probe.compare(folder / "1.0", folder / "whole")
    assert result.passed and len(result.logprobs.tokens) == 4, result
    result = npu_probe.compare(folder / "1.01", folder / "whole")
    assert [(each.module, each.position, each.step) for each in result.culprits] == [("1", 3, 3)], result


CHECKS = [
    eager_is_unchanged_and_equals_the_cpu,
    three_replays_equal_three_eager_calls,
    replayed_tokens_are_compared_with_one_pass,
]
