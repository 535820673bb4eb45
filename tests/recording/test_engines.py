"""Serving engines: their custom operators, their ways of calling modules, and their warm-up."""

import pytest
import torch
from torch import nn

import npu_probe
from tests.cases.engines import DecoratedDecoder, Runner
from tests.support import find, only

LAYER = ["qkv", "attn.o", "attn", ""]
DECODER = ["embed", *(f"layers.{index}.{name}".strip(".") for index in range(2) for name in LAYER), ""]
PATHS = [*(f"model.{path}".strip(".") for path in DECODER), "lm_head"]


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


def test_a_fault_inside_a_custom_operator_is_found(record):
    runs = []
    for scale in (0.25, 0.25, 1.0):
        runner = Runner("vllm")
        runner.model.model.layers[1].attn.scale[0] = scale
        runs.append(record(runner.model, runner.serve, step_on="forward"))
    assert npu_probe.compare(runs[1], runs[0]).verdict == "identical"
    (culprit,) = npu_probe.compare(runs[2], runs[0]).culprits
    assert (culprit.module, culprit.op) == ("model.layers.1.attn", "aten.mul.Tensor")


@pytest.mark.parametrize("is_given", [True, False])
@pytest.mark.parametrize(("style", "expected"), [("vllm", [*PATHS, ""]), ("sglang", PATHS), ("bare", DECODER)])
def test_module_paths_are_those_of_the_model(record, style, expected, is_given):
    runner, own_call = Runner(style), DecoratedDecoder.__call__
    run = record(runner.model if is_given else None, runner.serve, step_on="forward", level="L0")
    assert run.steps == [0, 1, 2] and paths(run, 1) == expected and run.complete
    lacks_a_call = style == "sglang" or (style == "bare" and not is_given)
    assert any("outside its own call" in note for note in npu_probe.compare(run, run).notes) == lacks_a_call
    assert DecoratedDecoder.__call__ is own_call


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
