"""Serving engines: their custom operators, their ways of calling modules, and their warm-up."""

import inspect
import json
import os
import re
import subprocess
import sys
import threading

import pytest
import torch
from torch import nn

import npu_probe
from tests.cases.engines import DecoratedDecoder, LanguageModel, Runner
from tests.cases.workloads import Fn
from tests.support import ROOT, environment, find, needs_graph_taps, only, run_script

LAYER = ["qkv", "attn.o", "attn", ""]
DECODER = ["embed", *(f"layers.{index}.{name}".strip(".") for index in range(2) for name in LAYER), ""]
PATHS = [*(f"model.{path}".strip(".") for path in DECODER), "lm_head"]
WHOLE = [*PATHS, ""]


def paths(run, step):
    return [record.module for record in find(run, kind="module", step=step)]


def test_operators_inside_a_python_custom_operator_are_recorded(record):
    runner, results = Runner("vllm"), []
    run = record(runner.model, lambda: results.append(runner.serve()), step_on="forward", task="tensor")
    assert run.complete and not run.warnings
    inside = find(run, module="model.layers.1.attn", kind="op", step=1)
    assert {"aten.copy_.default", "aten.softmax.int"} < {each.op for each in inside}
    assert inside[-1].op == "engine.attention.default"
    assert only(run, "softmax", module="model.layers.1.attn", step=1).code.startswith("output.copy_")
    assert torch.equal(results[0], Runner("vllm").serve())


def test_a_pattern_finds_an_operator_inside_one_that_it_leaves_out(record):
    runner = Runner("vllm")
    assert [each.op for each in record(runner.model, runner.serve, include="softmax").records()] == [
        "aten.softmax.int"
    ] * 6


@pytest.mark.parametrize("level", ["mix", "L1"])
def test_a_fault_inside_a_custom_operator_is_found(record, level):
    runs = []
    for scale in (0.25, 0.25, 1.0):
        runner = Runner("vllm")
        runner.model.model.layers[1].attn.scale[0] = scale
        runs.append(record(runner.model, runner.serve, step_on="forward", level=level))
    assert not npu_probe.compare(runs[2], runs[0]).gaps
    assert npu_probe.compare(runs[1], runs[0]).verdict == "identical"
    (culprit,) = npu_probe.compare(runs[2], runs[0]).culprits
    assert (culprit.module, culprit.op) == ("model.layers.1.attn", "aten.mul.Tensor")


@pytest.mark.parametrize("is_given", [True, False])
@pytest.mark.parametrize(
    ("style", "expected"), [("vllm", WHOLE), ("sglang", WHOLE), ("bound", PATHS), ("bare", DECODER)]
)
def test_module_paths_are_those_of_the_model(record, style, expected, is_given):
    runner, methods = Runner(style), (DecoratedDecoder.__call__, LanguageModel.forward)
    run = record(runner.model if is_given else None, runner.serve, step_on="forward", level="L0")
    assert run.steps == [0, 1, 2] and paths(run, 1) == expected and run.complete
    lacks_a_call = style in ("sglang", "bound") or (style == "bare" and not is_given)
    assert any("outside its own call" in note for note in npu_probe.compare(run, run).notes) == lacks_a_call
    assert (DecoratedDecoder.__call__, LanguageModel.forward) == methods


@pytest.mark.parametrize("level", ["mix", "L0"])
def test_after_a_warm_up_calls_of_forward_compare_with_ordinary_calls(record, level):
    def serve(style):
        runner = Runner(style)
        return record(None, lambda: runner.serve(1), level=level, step_on="forward", skip_inside="_dummy_run")

    result = npu_probe.compare(serve("sglang"), serve("vllm"))
    assert result.verdict == "identical" and not result.notes


def test_a_model_that_is_called_either_way_has_one_record_each_time(record):
    model, ids = Runner("sglang").model, torch.arange(4)
    run = record(
        model, torch.no_grad()(lambda: (model.forward(ids), model(ids), model.forward(ids))), step_on="forward"
    )
    assert [paths(run, step) for step in run.steps] == [PATHS, WHOLE, WHOLE]


def test_a_wrapped_forward_keeps_its_signature(record):
    model, ids, seen = Runner("sglang").model, torch.arange(4), []

    def run():
        model.forward(ids)
        spec = inspect.getfullargspec(model.forward)
        seen.append((spec, LanguageModel.forward(**dict(zip(spec.args, (model, ids), strict=False))).shape))

    with torch.no_grad():
        run()
        record(model, run)
    assert seen[0] == seen[1]


def test_symbolic_tracing_is_no_call(record):
    class Own(nn.Sequential):
        def __call__(self, x):
            return self.forward(x)

    model = nn.Sequential(Own(nn.Linear(2, 2)))
    run = record(model, lambda: (model(torch.ones(2)), torch.fx.symbolic_trace(model)), step_on="forward")
    assert run.steps == [0] and paths(run, 0) == ["0.0", "0", ""] and not run.warnings


def test_a_call_that_goes_either_way_has_one_record(record):
    class Either(nn.Linear):
        def __call__(self, x):
            return self.forward(x) if len(x) > 1 else super().__call__(x)

    model = nn.Sequential(Either(2, 2))
    run = record(model, lambda: [model(torch.ones(rows, 2)) for rows in (1, 2)])
    assert paths(run, 0) == ["0", "", "0", ""]


def test_parts_that_a_method_calls_or_only_reads_have_their_names(record):
    class Model(nn.Module):
        def __init__(self):
            super().__init__()
            self.embed, self.head = nn.Embedding(4, 2), nn.Linear(2, 4)

        def score(self, ids):
            return self.embed(ids) @ self.head.weight.T

    model = Model()
    run = record(None, lambda: model.score(torch.arange(4)))
    assert paths(run, 0) == ["embed"] and only(run, "aten.mm").inputs[1].name == "head.weight"


def compiled_runner(how):
    torch.compiler.reset()
    runner = Runner("vllm_compiled" if how == "own __call__" else "vllm" if how == "no Dynamo" else "sglang")
    decoder = runner.model.model
    if how == "forward":
        decoder.forward = torch.compile(decoder.forward, backend="eager")
    elif how == "wrapper":
        runner.model.model = torch.compile(decoder, backend="eager")
    elif how == "no Dynamo":  # as a graph that vLLM has loaded from its cache
        decoder.compiled = lambda ids: torch.nn.functional.embedding(ids, decoder.embed.weight)
    return runner


@pytest.mark.parametrize("level", ["mix", "L0", "L1"])
@pytest.mark.parametrize(
    ("how", "is_warm"),
    [("own __call__", False), ("own __call__", True), ("forward", True), ("wrapper", False), ("no Dynamo", True)],
)
def test_a_compiled_inner_model_is_said_aloud_and_passes_only_on_its_boundary(record, how, is_warm, level):
    runner, results = compiled_runner(how), []
    if is_warm:
        runner.serve()
    with pytest.warns(npu_probe.ProbeWarning, match="Module 'model' is compiled") as caught:
        run = record(runner.model, lambda: results.append(runner.serve()), step_on="forward", level=level)
    assert len(caught) == 1 and torch.equal(results[0], compiled_runner(how).serve())
    result = npu_probe.compare(run, run)
    assert run.complete and result.passed == (level != "L1")
    assert "Module 'model' is compiled" in " ".join(result.notes if result.passed else result.gaps)
    if level == "mix":
        assert "compiled" in only(run, kind="module", module="model", step=1).flags
        assert [each.module for each in find(run, "softmax", step=1)] == ["model"] * 2 * (how != "no Dynamo")


def test_one_compiled_submodule_among_eager_ones_is_said_aloud(record):
    first, second = nn.Linear(2, 2), nn.Linear(2, 2)
    hidden = torch.compile(lambda x: second(x), backend="eager")
    model = Fn(lambda _, x: hidden(first(x)), first=first, second=second)
    with pytest.warns(npu_probe.ProbeWarning, match="Module '' is compiled"):
        assert "only its boundary" in record(model, lambda: model(torch.ones(2)), level="L0").warnings[0]


@pytest.mark.filterwarnings("ignore")
@pytest.mark.parametrize("level", ["mix", "L0"])
@pytest.mark.parametrize("is_reference_compiled", [True, False])
def test_a_fault_inside_a_compiled_inner_model_shows_at_its_boundary(record, level, is_reference_compiled):
    runs = []
    for factor, is_compiled in ((1.1, True), (1.0, True), (1.0, is_reference_compiled)):
        runner = compiled_runner("own __call__") if is_compiled else Runner("vllm")
        runner.model.model.layers[1].qkv.weight.data.mul_(factor)
        runs.append(record(runner.model, runner.serve, step_on="forward", level=level))
    faulty, healthy, reference = runs
    assert npu_probe.compare(faulty, reference).verdict == "diverged"
    assert not npu_probe.compare(healthy, reference).culprits


def test_a_compiled_function_without_modules_is_said_aloud_and_judged_at_the_edge(record):
    fused = torch.compile(lambda x: x.sin(), backend="eager")
    model = Fn(lambda _, x: fused(x), unused=nn.ReLU())
    with pytest.warns(npu_probe.ProbeWarning, match="calls a function that is compiled"):
        run = record(model, lambda: model(torch.ones(2)))
    result = npu_probe.compare(run, run)
    assert result.passed and "calls a function that is compiled" in " ".join(result.notes)


def test_a_model_that_is_given_compiled_is_judged_at_its_boundary():
    model = nn.Sequential(nn.Linear(2, 2))
    with pytest.warns(npu_probe.ProbeWarning, match="only its boundary"):
        result = npu_probe.compare(torch.compile(model, backend="eager"), model, inputs=(torch.ones(1, 2),))
    assert result.passed and "only its boundary" in " ".join(result.notes)


@needs_graph_taps
def test_our_backend_leaves_nothing_unseen(record):
    runner = Runner("vllm")
    decoder = runner.model.model
    decoder.compiled = torch.compile(decoder.forward, backend="npu_probe", options={"inner": "eager"})
    run = record(runner.model, runner.serve, step_on="forward")
    assert run.complete and only(run, kind="module", module="model.layers.1.qkv", step=1)


@pytest.mark.parametrize("level", ["mix", "L0", "L1"])
def test_dummy_runs_are_neither_recorded_nor_counted(record, level):
    plain, options = Runner("vllm"), {"step_on": "forward", "level": level, "steps": "1-2"}
    reference = record(plain.model, plain.serve, **options)
    busy = Runner("vllm")
    target = record(busy.model, lambda: busy.serve(warm_ups=2), skip_inside="_dummy_*", **options)
    assert [each.name for each in target.records()] == [each.name for each in reference.records()]
    assert npu_probe.compare(target, reference).passed and not target.warnings


def test_a_dummy_run_on_another_thread_keeps_no_step_open(record):
    has_begun, may_end = threading.Event(), threading.Event()
    model = Fn(lambda _, x: x + 1 if x is not None else (has_begun.set(), may_end.wait(60)))

    def _dummy_run():
        model(None)

    def serve():
        (thread := threading.Thread(target=_dummy_run)).start()
        has_begun.wait(60)
        for _ in range(3):
            model(torch.ones(1))
        may_end.set()
        thread.join()

    assert record(model, serve, step_on="forward", skip_inside="_dummy_run").steps == [0, 1, 2]


def test_a_warm_up_that_trains_ends_no_step_and_one_between_forward_and_backward_loses_nothing(record):
    model = nn.Linear(2, 2)
    optimizer = torch.optim.SGD(model.parameters(), lr=0.1)

    def train(between=lambda: None):
        loss = model(torch.ones(2)).sum()
        between()
        loss.backward()
        optimizer.step()

    def warm_up():
        train()

    def evaluate():
        npu_probe.save("skipped", model(torch.zeros(2)))

    options = {"step_on": "optimizer", "level": "L0", "skip_inside": "warm_up,evaluate"}
    run = record(model, lambda: (warm_up(), train(evaluate), warm_up(), train()), **options)
    phases = ("forward", "backward", "optimizer")
    assert [(each.step, each.phase) for each in run.records()] == [(step, each) for step in (0, 1) for each in phases]


@needs_graph_taps
def test_a_warm_up_of_a_compiled_function_is_left_out(record):
    model = nn.Sequential(nn.Linear(2, 2))
    compiled = torch.compile(lambda x: model(x), backend="npu_probe", options={"inner": "eager"})

    def call(x):
        return compiled(torch.full((1, 2), x))

    def warm_up():
        call(0.0)

    options = {"step_on": "forward", "skip_inside": "warm_up"}
    run = record(model, torch.no_grad()(lambda: (warm_up(), call(1.0), warm_up(), call(2.0))), **options)
    assert [(each.step, each.inputs[0].max) for each in find(run, "Linear")] == [(0, 1), (1, 2)]


def test_skip_inside_says_when_it_matches_nothing_or_everything(record):
    runner = Runner("vllm")
    with pytest.warns(npu_probe.ProbeWarning, match="Nothing ran inside.*dumy_run"):
        record(runner.model, runner.serve, skip_inside="dumy_run")
    with pytest.warns(npu_probe.ProbeWarning, match="Nothing was recorded.*skip_inside"):
        record(runner.model, runner.serve, skip_inside="serve")


@pytest.mark.slow
def test_an_unedited_engine(tmp_path):
    options = ["-o", tmp_path, "--skip-inside", "_dummy_*,profile_run"]
    command = [sys.executable, "-m", "npu_probe", "run", *options, "--", sys.executable, "-m", "tests.cases.engines"]
    subprocess.run([*command, "sglang"], cwd=ROOT, env=environment(), check=True)
    run = npu_probe.load(tmp_path)
    assert run.complete and not run.warnings and [paths(run, step) for step in run.steps] == [WHOLE] * 3


@pytest.mark.slow
def test_vllm_ascends_dump_option_through_the_documented_package(tmp_path):
    page = (ROOT / "docs/guide/serving.md").read_text(encoding="utf-8")
    subprocess.run(re.search(r"mkdir -p shim.*\n.*", page)[0], shell=True, cwd=tmp_path, check=True)
    config = json.loads(re.search(r"--additional-config '(.*)'", page)[1])["dump_config"]
    (tmp_path / "config.json").write_text(json.dumps(config | {"statistics": {"list": []}}))
    script = """
        import os, torch
        from msprobe.pytorch import PrecisionDebugger
        from tests.cases.engines import Runner

        runner, debugger = Runner("vllm"), PrecisionDebugger("config.json")
        for is_real in (True, False, True):
            runner._dummy_run()
            debugger.start(runner.model, scheduled_tokens={"request": 4})
            if is_real:
                runner.execute_model(torch.arange(4))
            assert hasattr(debugger, "stop")
            debugger.stop()
            debugger.step(**({} if is_real else {"dump": False}))
        os._exit(0)  # a worker is killed, and never closes the debugger
    """
    run_script(tmp_path, script, PYTHONPATH=os.pathsep.join(map(str, (tmp_path / "shim", ROOT))))
    run = npu_probe.load(tmp_path / "runs/npu")
    assert run.complete and [paths(run, step) for step in (0, 1)] == [WHOLE] * 2
    assert len(find(run, "softmax")) == 4
