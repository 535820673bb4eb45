"""Ways in which a recording could hang or break a run on an NPU, after the sources of torch_npu and vllm-ascend.

They run on the stand-in, in the process of `graph_scenarios`.
"""

import contextlib
import threading
import time
from concurrent.futures import ThreadPoolExecutor

import pytest
import torch
from torch import nn

import npu_probe
from npu_probe.errors import NonFiniteError, ProbeWarning
from npu_probe.storage import writer
from tests import fake_npu
from tests.ascend.on_device import graph_of
from tests.cases.workloads import Fn
from tests.support import find, only

log = fake_npu.log


def wide(device="npu", layers=2, width=128):
    """Its weights and activations are too large to be copied for the host."""
    torch.manual_seed(0)
    model = nn.Sequential(*(nn.Linear(width, width, bias=False) for _ in range(layers)))
    return model.to(device), torch.randn(100, width).to(device)


def graph_that_waits(function):
    """As vllm-ascend's attention does. Returns the graph, and the event to record after each replay."""
    event = torch.npu.ExternalEvent()
    return graph_of("npu", lambda: (event.wait(), function()))[0], event


@contextlib.contextmanager
def on_chip(name):
    """Of another card, since what we know of a card's chip is kept."""
    with pytest.MonkeyPatch.context() as patch, torch.npu.device(1):
        patch.setattr(log, "chip", name)
        npu_probe.summary.chips.is_recent.cache_clear()
        patch.setattr(npu_probe.summary.constants, "_uploaded", {})
        yield "npu:1"
    npu_probe.summary.chips.is_recent.cache_clear()


@torch.no_grad()
def a_graph_that_waits_for_the_host_never_hangs(folder):
    cases = [{"on_nonfinite": "raise"}, {"task": "tensor", "queue_bytes": 2**16}, {"queue_bytes": 8192}]
    model, x = wide()
    for number, options in enumerate(cases):
        with npu_probe.capture(model, folder / str(number), **options):
            graph, event = graph_that_waits(lambda: model(x))
            for _ in range(3):
                graph.replay()
                x.sin()  # the engine prepares its attention's arguments
                event.record()
        run = npu_probe.load(folder / str(number))
        assert run.complete and len(find(run, "sin")) == 3
        assert [record.outputs[0].norm for record in find(run, "Sequential")] == pytest.approx(
            [model(x).cpu().norm().item()] * 3
        )


@torch.no_grad()
def a_nan_in_such_a_graph_is_raised_before_the_next_replay(folder):
    model, x = wide()
    for replays in (1, 2):  # after the last replay, closing raises it
        with (
            pytest.raises(NonFiniteError, match=r"aten\.log"),
            npu_probe.capture(model, folder / str(replays), on_nonfinite="raise"),
        ):
            graph, event = graph_that_waits(lambda: model(x).log())
            for _ in range(replays):
                graph.replay()
                event.record()
        assert event.waits == event.records == 1


@torch.no_grad()
def closing_gives_up_on_a_graph_that_is_never_released(folder):
    model, x = wide()
    with pytest.MonkeyPatch.context() as patch, pytest.warns(ProbeWarning, match="did not deliver"):
        patch.setattr(writer, "CLOSING_PATIENCE", 0.1)
        with pytest.raises(KeyError), npu_probe.capture(model, folder):
            graph, event = graph_that_waits(lambda: model(x))
            graph.replay()
            raise KeyError
    event.record()
    assert not npu_probe.load(folder).complete


def a_late_error_reaches_the_user(folder):
    """Our launch is the next after the one that fails, or else the writer's thread is first to touch the queue."""

    def by_a_kernel(_, x):
        torch.npu.current_stream().enqueue("a kernel of the user's", fails=True)
        return x

    def then_idle(probe, model, x):
        model(x)
        probe.pause()
        x.sin()
        probe.flush()
        probe.step()

    cases = {
        "operator": (Fn(lambda _, x: x.sin()), {}, lambda _, model, x: model(x)),
        "module": (Fn(by_a_kernel), {"level": "L0"}, lambda _, model, x: model(x)),
        "writer": (nn.Identity(), {}, then_idle),
    }
    log.missing.add("aten.sin")
    for name, (model, options, run) in cases.items():
        log.cards.clear()
        x = wide()[1]
        with (
            pytest.warns(ProbeWarning, match="incomplete"),
            npu_probe.capture(model, folder / name, **options) as probe,
            pytest.raises(RuntimeError, match="Inner error"),
        ):
            run(probe, model, x)
        dump = npu_probe.load(folder / name)
        assert not dump.complete and npu_probe.compare(dump, dump).verdict == "inconclusive"


def what_a_failed_card_has_dropped_is_not_measured(folder):
    model, x = wide()
    with pytest.warns(ProbeWarning, match="did not deliver"), npu_probe.capture(model, folder) as probe:
        expected = model(x).detach().cpu().norm().item()
        probe.flush()
        torch.npu.current_stream().enqueue("a kernel of the user's", fails=True)
        with pytest.raises(RuntimeError, match="Inner error"):
            torch.npu.synchronize()
        model(x)
    before, after = (record.outputs[0] for record in find(npu_probe.load(folder), "Sequential"))
    assert before.norm == pytest.approx(expected)
    assert (after.status, after.norm) == ("skipped", None), after


def a_late_error_passes_through_the_monitor(folder):
    model, x = wide()
    optimizer = torch.optim.SGD(model.parameters(), lr=0.1)
    with pytest.warns(ProbeWarning), npu_probe.monitor(model, optimizer, folder):
        model(x).sum().backward()
        torch.npu.current_stream().enqueue("a kernel of the user's", fails=True)
        with pytest.raises(RuntimeError, match="Inner error"):
            optimizer.step()


def only_the_ranks_own_card_is_opened(folder):
    def rank():
        torch.npu.set_device(1)
        model, x = wide("npu:1")
        with npu_probe.capture(model, folder, task="tensor"), torch.no_grad():
            model(x)

    log.cards.clear()
    with ThreadPoolExecutor(1) as pool:
        pool.submit(rank).result()
    assert list(log.cards) == [1]
    assert only(npu_probe.load(folder), "Sequential").outputs[0].device == "npu:1"


@torch.no_grad()
def a_private_layout_is_converted_before_it_is_read(folder):
    for device in ("cpu", "npu"):
        model, x = wide(device)
        for layer in model if device == "npu" else ():
            layer.weight = nn.Parameter(torch.ops.npu.npu_format_cast(layer.weight, fake_npu.FRACTAL_NZ))
        with npu_probe.capture(model, folder / device, task="tensor"):
            model(x)
    result = npu_probe.compare(folder / "npu", folder / "cpu")
    assert result.verdict == "identical", result
    saved = only(npu_probe.load(folder / "npu"), "Linear", module="0").inputs[1]
    assert torch.equal(saved.tensor(), model[0].weight.cpu())

    x = torch.ops.npu.npu_format_cast(x, fake_npu.FRACTAL_NZ)
    with pytest.warns(ProbeWarning, match="FRACTAL_NZ"), npu_probe.capture(model, folder / "graph"):
        graph_of("npu", lambda: model(x))[0].replay()
    given, weight = only(npu_probe.load(folder / "graph"), "Linear", module="0").inputs
    assert (given.status, weight.fingerprint) == ("skipped", saved.fingerprint)


@torch.no_grad()
def a_graph_class_with_two_names_is_followed_once(folder):
    model, x = wide()
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(torch.cuda, "CUDAGraph", torch.npu.NPUGraph)  # as torch_npu's transfer_to_npu does
        with npu_probe.capture(model, folder, step_on="forward"):
            graph, _ = graph_of("npu", lambda: model(x))
            graph.replay()
            graph.replay()
    run = npu_probe.load(folder)
    assert run.complete and [record.step for record in find(run, "Sequential")] == [0, 1]


@torch.no_grad()
def parameters_are_measured_outside_a_graph(folder):
    model, x = wide(width=2048)
    x = x[:2].clone()
    own = len(graph_of("npu", lambda: model(x))[0].tasks)
    with pytest.warns(ProbeWarning, match="Nothing was"), npu_probe.capture(model, folder / "off", enabled=False):
        assert len(graph_of("npu", lambda: model(x))[0].tasks) == own
    with pytest.warns(ProbeWarning, match="still reads"), npu_probe.capture(model, folder / "on", level="L1") as probe:
        graph, _ = graph_of("npu", lambda: model(x))
        assert len(graph.tasks) == own + 3  # the input and two results
        graph.replay()
        log.clear()
        graph.replay()
        assert len(log.launches) == 1
        probe.step()
        model[0].weight.mul_(2)
        model[1].weight.data = model[1].weight * 2
        graph.replay()
    first, _, _, _, doubled, replaced = (record.inputs[1] for record in find(npu_probe.load(folder / "on"), "mm"))
    assert doubled.norm == pytest.approx(2 * first.norm) and (first.name, replaced.norm) == ("0.weight", None)


@torch.no_grad()
def older_chips_get_no_operator_that_they_lack(folder):
    model, x = wide("cpu")
    with npu_probe.capture(model, folder / "cpu"):
        model(x)
    for chip in ("Ascend310P3", "Ascend910A"):
        with on_chip(chip) as device, pytest.warns(ProbeWarning, match="no fingerprint"):
            model, x = wide(device)
            with npu_probe.capture(model, folder / chip) as probe:
                model[0].register_forward_hook(lambda *_: probe.flush())  # so that the host finishes some values
                model(x)
                torch.ones(2**22, device=device)
        assert not log.cards[1].has_failed
        run = npu_probe.load(folder / chip)
        assert only(run, "ones").outputs[0].norm == 2**11
        assert not any(value.unseen_write for record in run.records() for value in (*record.inputs, *record.outputs))
        ours, theirs = (only(each, "Sequential").outputs[0] for each in (run, npu_probe.load(folder / "cpu")))
        assert (ours.min, ours.max, ours.norm) == (theirs.min, theirs.max, pytest.approx(theirs.norm))


def the_launch_queue_is_never_drained(folder):
    model, x = wide()
    log.clear()
    with npu_probe.capture(model, folder):
        model(x).sum().backward()
        torch.ones(2**22, device="npu")
        time.sleep(2 * writer.WRITE_INTERVAL)
    assert log.blocking and not log.blocking_on(threading.current_thread())


SCENARIOS = [
    a_graph_that_waits_for_the_host_never_hangs,
    a_nan_in_such_a_graph_is_raised_before_the_next_replay,
    closing_gives_up_on_a_graph_that_is_never_released,
    a_late_error_reaches_the_user,
    what_a_failed_card_has_dropped_is_not_measured,
    a_late_error_passes_through_the_monitor,
    only_the_ranks_own_card_is_opened,
    a_private_layout_is_converted_before_it_is_read,
    a_graph_class_with_two_names_is_followed_once,
    parameters_are_measured_outside_a_graph,
    older_chips_get_no_operator_that_they_lack,
    the_launch_queue_is_never_drained,
]
