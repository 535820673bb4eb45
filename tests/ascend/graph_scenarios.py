"""What only the stand-in can show about device graphs. Run as a module: it changes its process for good."""

import gc
import json
import sys
import traceback
import warnings
import weakref
from pathlib import Path

import pytest
import torch

import npu_probe
from npu_probe.recording.sources.graphs import source
from tests.ascend import device_faults, on_device, replaying_graph
from tests.ascend.on_device import assert_same, graph_of, make, paused
from tests.fake_npu_queue import Hang
from tests.support import find, only


def roots(run):
    return [(record.step, record.line.root) for record in find(run, "Net", phase="forward")]


def a_replay_is_a_root_call(folder):
    model, (x, y, _) = make("npu")
    cases = [
        ({"step_on": "forward"}, [(0, 0), (1, 0), (2, 0), (3, 0)]),
        ({"step_on": "forward", "steps": [2]}, [(2, 0)]),
        ({"step_on": "forward", "token_range": (1, 2)}, [(1, 0), (2, 0)]),
        ({"token_range": (1, 2)}, [(0, 1), (0, 2)]),
    ]
    for number, (options, expected) in enumerate(cases):
        with npu_probe.capture(model, folder / str(number), **options) as probe:
            first, _ = graph_of("npu", lambda: model(x))
            with paused(probe):
                second, _ = graph_of("npu", lambda: model(y[:8]))
            for graph in (first, second, first, second):
                graph.replay()
        run = npu_probe.load(folder / str(number))
        assert roots(run) == expected and run.complete
        assert [r.outputs[0].shape[0] for r in find(run, "Net")] == [(64, 8)[sum(at) % 2] for at in expected]


def a_graph_from_the_warm_up_is_followed(folder):
    model, (x, *_) = make("npu")

    def warm_up(graph=None):
        model(x)
        graph = graph or graph_of("npu", lambda: model(x))[0]
        graph.replay()
        return graph

    with npu_probe.capture(model, folder, step_on="forward", skip_inside="warm_up"):
        graph = warm_up()
        graph.replay()
        warm_up(graph).replay()
    run = npu_probe.load(folder)
    assert roots(run) == [(0, 0), (1, 0)] and run.complete


def a_training_step_replays(folder):
    for replays in (True, False):
        model, (x, *_) = make("npu")
        optimizer = torch.optim.SGD(model.parameters(), lr=2**-20)

        def step(model=model, optimizer=optimizer, x=x):
            optimizer.zero_grad()
            model(x).sum().backward()
            optimizer.step()

        with npu_probe.capture(model, folder / str(replays), step_on="optimizer"):
            run = graph_of("npu", step)[0].replay if replays else step
            for _ in range(3):
                run()
    replayed = npu_probe.load(folder / "True")
    assert_same(replayed, npu_probe.load(folder / "False"))
    assert replayed.steps == [0, 1, 2]
    assert only(replayed, "ReLU", phase="backward", step=2).forward.step == 2


def graphs_inside_a_call_feed_each_other(folder):
    model, (x, *_) = make("npu")
    graphs = []

    def forward(x):
        if not graphs:
            first, hidden = graph_of("npu", lambda: model.up(x).sin())
            graphs.extend([first, *graph_of("npu", lambda: model.down(hidden))])
        graphs[0].replay()
        graphs[1].replay()
        return graphs[2]

    model.forward = forward
    with npu_probe.capture(model, folder, step_on="forward", steps=[1]), torch.no_grad():
        model(x)
        model(x)
    run = npu_probe.load(folder)
    assert roots(run) == [(1, 0)] and only(run, "sin").parent.name == "Net:forward"
    assert only(run, "Linear", module="down").inputs[0].producer == "aten.sin.default:forward"
    assert only(run, "Net").outputs[0].producer == "down:aten.addmm.default:forward"


def the_writer_has_no_device_work_during_a_capture(folder):
    model, (x, *_) = make("npu")
    with npu_probe.capture(model, folder, task="tensor") as probe:
        model(x)
        graph, _ = graph_of("npu", lambda: (model(x), probe.flush()))
        graph.replay()
        graph_of("npu", probe.flush)
    run = npu_probe.load(folder)
    eager, replayed = (record.outputs[0] for record in find(run, "Net"))
    assert run.complete and torch.equal(eager.tensor(), replayed.tensor())


def an_earlier_graph_is_reported(folder):
    model, (x, *_) = make("npu")
    graph, _ = graph_of("npu", lambda: model(x))
    with pytest.warns(UserWarning, match="captured before"), npu_probe.capture(model, folder):
        model(x)
        graph.replay()
    run = npu_probe.load(folder)
    assert not run.complete and "captured before" in " ".join(run.warnings)
    assert npu_probe.compare(run, run).verdict == "inconclusive"


def buffers_live_as_long_as_the_graph(folder):
    model, (x, *_) = make("npu")
    methods = dict(vars(torch.npu.NPUGraph))
    with npu_probe.capture(model, folder):
        graph, output = graph_of("npu", lambda: model(x))
        graph.replay()
    assert dict(vars(torch.npu.NPUGraph)) == methods
    buffer = weakref.ref(next(item for item in source._buffers[graph][0] if item.summary).summary.batch.data)
    gc.collect()
    x.mul_(2)
    graph.replay()
    assert buffer() is not None and torch.equal(output.cpu(), model(x).cpu())
    del graph, output
    gc.collect()
    gc.collect()
    assert buffer() is None


def a_failed_capture_leaves_eager_recording_intact(folder):
    model, (x, *_) = make("npu")
    with npu_probe.capture(model, folder):
        with pytest.raises(RuntimeError, match="illegal during a graph capture"):
            graph_of("npu", lambda: model(x).sum().item())
        graph = torch.npu.NPUGraph()
        graph.fails_to_end = True
        graph.capture_begin()
        model(x)
        with pytest.raises(RuntimeError, match="invalidated"):
            graph.capture_end()
        model(x)
    run = npu_probe.load(folder)
    assert roots(run) == [(0, 0)] and run.complete and only(run, "Net").outputs[0].nan_count == 0
    assert not any("replayed" in record.flags for record in run.records())


def nothing_of_ours_enters_a_task_group(folder):
    from torch_npu.npu._npugraph_handlers.npugraph_handler import NpuGraphOpHandler, register_npu_graph_handler

    register_npu_graph_handler(["relu.default"])(type("Handler", (NpuGraphOpHandler,), {}))
    model, (x, *_) = make("npu")
    kept = []  # the vendor holds an operator's arguments only weakly
    model.up.register_forward_hook(lambda module, inputs, output: kept.append(output))

    def by_hand():
        torch.npu.graph_task_group_begin(None)
        x.cos()
        torch.npu.graph_task_group_end(None)
        return x.sin()

    with npu_probe.capture(model, folder), torch.no_grad():
        graph, _ = graph_of("npu", lambda: model(x), auto_dispatch_capture=True)
        graph.update([{}])
        graph.replay()
        graph_of("npu", by_hand)[0].replay()
    assert not torch.utils._python_dispatch._get_current_dispatch_mode_stack()
    assert replaying_graph.task_groups == [["aten.relu.default"], ["aten.relu.default"], ["aten.cos.default"]]
    run = npu_probe.load(folder)
    assert only(run, "relu").outputs[0].max == kept[0].cpu().max() and only(run, "sin").outputs[0].nan_count == 0
    assert len(run.warnings) == 1 and "task groups" in run.warnings[0]


def a_replay_can_raise_on_nan(folder):
    model, (x, *_) = make("npu")
    with npu_probe.capture(model, folder, on_nonfinite="raise"):
        graph, _ = graph_of("npu", lambda: model(x).log())
        with pytest.raises(npu_probe.ProbeError, match=r"aten\.log"):
            graph.replay()


def l2_brackets_the_selected_operators(folder):
    model, (x, *_) = make("npu")
    launches, npu = replaying_graph.log.launches, sys.modules["torch_npu.npu"]
    with pytest.raises(npu_probe.ProbeError, match="init_dump"):
        npu_probe.capture(model, folder, level="L2")
    assert not folder.exists()
    npu.is_available = lambda: True
    for name in ("synchronize", "init_dump", "set_dump", "finalize_dump"):
        setattr(npu, name, lambda *args, name=name: launches.append((name, *args)))
    for _ in range(2):
        launches.clear()
        with npu_probe.capture(model, folder, level="L2", include=["down"], overwrite=True):
            model(x)
            graph_of("npu", lambda: model(x))
    file, wait = folder / "rank0" / "kernel_dump.json", ("synchronize",)
    start = launches.index(wait)
    bracket = [wait, ("init_dump",), ("set_dump", str(file)), wait, "aten.addmm.default", wait, ("finalize_dump",)]
    assert launches[start : start + 8] == [*bracket, wait] and launches.count(("init_dump",)) == 1
    settings = {"dump_list": [], "dump_path": str(file.with_name("kernels")), "dump_mode": "all"}
    assert json.loads(file.read_text()) == {"dump": {**settings, "dump_op_switch": "on"}}
    run = npu_probe.load(folder)
    assert only(run, "addmm").module == "down" and "inside a device graph" in run.warnings[0]


SCENARIOS = [
    a_replay_is_a_root_call,
    a_graph_from_the_warm_up_is_followed,
    a_training_step_replays,
    graphs_inside_a_call_feed_each_other,
    the_writer_has_no_device_work_during_a_capture,
    an_earlier_graph_is_reported,
    buffers_live_as_long_as_the_graph,
    a_failed_capture_leaves_eager_recording_intact,
    nothing_of_ours_enters_a_task_group,
    a_replay_can_raise_on_nan,
    l2_brackets_the_selected_operators,
    *device_faults.SCENARIOS,
]

if __name__ == "__main__":
    replaying_graph.install(sys.argv[1])
    warnings.simplefilter("error", npu_probe.errors.ProbeWarning)
    outcomes = {}
    for check in (*on_device.CHECKS, *SCENARIOS):
        if sys.argv[2:] and check.__name__ not in sys.argv[2:]:
            continue
        replaying_graph.log.recover()
        folder = Path(check.__name__).resolve()
        try:
            check(folder) if check in SCENARIOS else check("npu", folder, replaying_graph.log)
            outcomes[check.__name__] = ""
        except (Exception, Hang, pytest.fail.Exception):
            outcomes[check.__name__] = traceback.format_exc()
    print(json.dumps(outcomes))
