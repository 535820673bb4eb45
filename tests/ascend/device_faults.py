"""Ways in which a recording could hang or break a run on an NPU, after the sources of torch_npu and vllm-ascend.

They run on the stand-in, in the process of `graph_scenarios`.
"""

import contextlib
import sys
import threading
import time
import types
from concurrent.futures import ThreadPoolExecutor

import pytest
import torch
from torch import nn

import npu_probe
from npu_probe.device_checkup import Checkup
from npu_probe.errors import NonFiniteError, ProbeWarning
from npu_probe.storage import writer
from npu_probe.summary import failures, fused, paths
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
def on_chip(name, card=1):
    """What we know of a card's chip is kept, so it is forgotten before and after."""
    with pytest.MonkeyPatch.context() as patch, torch.npu.device(card):
        patch.setattr(log, "chip", name)
        npu_probe.summary.chips.is_recent.cache_clear()
        patch.setattr(npu_probe.summary.constants, "_uploaded", {})
        yield f"npu:{card}"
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


def the_doctor_passes_a_graph_on_an_older_chip(folder):
    """On card 0, where torch_npu has made the one stream on which it captures."""
    with on_chip("Ascend310P3", card=0) as device, pytest.warns(ProbeWarning, match="no fingerprint"):
        doctor = Checkup(device, folder)
        doctor.choose_device()
        assert "keeps the bits" in doctor.graph()


def the_launch_queue_is_never_drained(folder):
    model, x = wide()
    log.clear()
    with npu_probe.capture(model, folder):
        model(x).sum().backward()
        torch.ones(2**22, device="npu")
        time.sleep(2 * writer.WRITE_INTERVAL)
    assert log.blocking and not log.blocking_on(threading.current_thread())


def a_failure_met_by_a_copy_to_the_host_is_the_users(folder):
    """torch_npu words this one differently, and `task="check"` copies on the user's thread."""
    error = RuntimeError("ACL stream synchronize failed, error code:507035")
    assert failures.is_device_failure(error)

    def fail(*_):
        raise error

    model, x = wide()
    with (
        pytest.warns(ProbeWarning, match="incomplete"),
        npu_probe.capture(model, folder, task="check"),
        pytest.raises(RuntimeError, match="507035"),
        pytest.MonkeyPatch.context() as patch,
    ):
        user, finish = threading.current_thread(), fake_npu.Stream.finish
        patch.setattr(
            fake_npu.Stream, "finish", lambda *a: (fail if threading.current_thread() is user else finish)(*a)
        )
        model(x)


@contextlib.contextmanager
def with_trial(trial):
    """Triton seems to be installed, and has not been tried yet."""
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(paths, "_objections", {})
        patch.setattr(paths, "why_triton_is_not_tried", lambda device: None)
        patch.setattr(fused, "trial", trial)
        yield


@torch.no_grad()
def a_trial_that_raises_leaves_the_summaries_to_operators(folder):
    def trial(*_):
        raise TypeError("the launcher takes other arguments")

    model, x = wide()
    with with_trial(trial), pytest.warns(ProbeWarning, match="other arguments"), npu_probe.capture(model, folder):
        expected = model(x).cpu().norm().item()
    assert only(npu_probe.load(folder), "Sequential").outputs[0].norm == pytest.approx(expected)


@torch.no_grad()
def the_trial_does_not_wait_for_an_earlier_graph(folder):
    model, x = wide()
    graph, event = graph_that_waits(lambda: model(x))
    with (
        with_trial(lambda *_: torch.npu.synchronize() or "it is wrong"),
        pytest.warns(ProbeWarning, match="captured before|it is wrong"),
        npu_probe.capture(model, folder),
    ):
        graph.replay()
        x.sin()
        event.record()
    assert only(npu_probe.load(folder), "sin").outputs[0].max <= 1


@torch.no_grad()
def a_tensor_of_many_dimensions_is_flattened(folder):
    """CANN's operators take eight."""
    for device in ("cpu", "npu"):
        model, x = Fn(lambda _, x: x.view([2] * 14)), torch.arange(2.0**14).to(device)
        with npu_probe.capture(model, folder / device, level="L0", task="tensor"):
            model(x)
    assert npu_probe.compare(folder / "npu", folder / "cpu").verdict == "identical"
    with pytest.warns(ProbeWarning, match="8 dimensions"), npu_probe.capture(model, folder / "strided", level="L0"):
        model.forward = lambda x: x.view([2] * 14).transpose(0, 5)
        model(x)
    assert not log.cards[0].has_failed


@torch.no_grad()
def the_writer_keeps_out_of_a_task_groups_update(folder):
    model, x = wide()
    with npu_probe.capture(model, folder) as probe:
        model(x)
        torch.npu.graph_task_update_begin(torch.npu.current_stream(), None)
        x.sin()
        probe.flush()  # the writer's thread may wake at any time
        torch.npu.graph_task_update_end(torch.npu.current_stream())
    assert npu_probe.load(folder).complete


def the_monitor_keeps_off_the_device_during_a_capture(folder):
    """Training loops capture their graphs after a few eager steps."""
    model, x = wide()
    optimizer = torch.optim.SGD(model.parameters(), lr=0.1)
    with npu_probe.monitor(model, optimizer, folder) as monitor:
        model(x).sum().backward()
        optimizer.step()
        graph_of("npu", monitor.flush)
    assert npu_probe.load(folder).complete
    with (
        pytest.warns(ProbeWarning, match="device graph|Nothing was"),
        npu_probe.monitor(model, optimizer, folder / "update", quantities=["activation"]) as monitor,
    ):
        model(x).sum().backward()
        graph_of("npu", lambda: (optimizer.step(), monitor.flush()))
    assert not any("failed" in each for each in npu_probe.load(folder / "update").warnings)


@torch.no_grad()
def a_weight_that_a_graph_changes_is_not_taken_on_trust(folder):
    """At L0 only its version shows the write, and a replay does not count that up."""
    for name, stages in {"before": ["sm"], "after": ["ms"], "apart": ["m", "s"]}.items():
        norms = []
        for replays in (True, False):
            model, x = wide(layers=1)
            work = {"m": lambda model=model, x=x: model(x), "s": lambda model=model: model[0].weight.mul_(2)}
            runs = [lambda stage=stage, work=work: [work[letter]() for letter in stage] for stage in stages]
            with npu_probe.capture(model, folder / f"{name}{replays}", level="L0"):
                runs = [graph_of("npu", run)[0].replay for run in runs] if replays else runs
                for run in runs * 2:
                    run()
            norms.append([r.inputs[1].norm for r in find(npu_probe.load(folder / f"{name}{replays}"), "Linear")])
        assert norms[0] == pytest.approx(norms[1]) and norms[0][1] == pytest.approx(2 * norms[0][0]), (name, norms)


@torch.no_grad()
def nothing_of_ours_stays_in_a_compilers_memory_pool(folder):
    """`reduce-overhead` warms a graph up in its pool, and raises if more than the results are alive there after."""
    model, x = wide()

    class NPUWarmupNode:
        def run(self, inputs):
            log.clear()
            result = model(*inputs)
            x.host.mul_(2)
            assert log.launches == ["aten.mm.default"] * 2
            return result

    with pytest.MonkeyPatch.context() as patch:
        patch.setitem(sys.modules, "torch_npu.npu._graph_tree", types.SimpleNamespace(NPUWarmupNode=NPUWarmupNode))
        outer = Fn(lambda _, x: NPUWarmupNode().run([x]))
        with npu_probe.capture([outer, model], folder):
            x.sin()
            outer(x).neg()
            x.cos()
    run = npu_probe.load(folder)
    assert run.complete and "torch.compile" in run.warnings[0]
    assert only(run, "Fn").outputs[0].norm == pytest.approx(only(run, "neg").outputs[0].norm)
    assert only(run, "cos").inputs[0].norm == pytest.approx(2 * only(run, "sin").inputs[0].norm)


def inference_mode_gives_the_cpus_dump(folder):
    """Its tensors have no version, and ours are shared with the code around it."""
    for device in ("cpu", "npu"):
        model, x = wide(device)
        with npu_probe.capture(model, folder / device):
            for mode in (torch.no_grad, torch.inference_mode, torch.no_grad):
                with mode():
                    y = model(x)
                    flat = y.view(-1)
                    y[:5].zero_()
                    flat.neg()
    result = npu_probe.compare(folder / "npu", folder / "cpu")
    assert result.verdict == "identical", result


SCENARIOS = [
    a_failure_met_by_a_copy_to_the_host_is_the_users,
    a_trial_that_raises_leaves_the_summaries_to_operators,
    the_trial_does_not_wait_for_an_earlier_graph,
    a_tensor_of_many_dimensions_is_flattened,
    the_writer_keeps_out_of_a_task_groups_update,
    the_monitor_keeps_off_the_device_during_a_capture,
    a_weight_that_a_graph_changes_is_not_taken_on_trust,
    nothing_of_ours_stays_in_a_compilers_memory_pool,
    inference_mode_gives_the_cpus_dump,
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
    the_doctor_passes_a_graph_on_an_older_chip,
    the_launch_queue_is_never_drained,
]
