"""`save`, in eager and in compiled code."""

import dataclasses

import numpy as np
import pytest
import torch
from torch import nn
from torch._dynamo.testing import CompileCounterWithBackend
from torch.utils.checkpoint import checkpoint

import npu_probe
from tests.support import find, needs_graph_taps
from tests.test_cli import invoke

pytestmark = pytest.mark.slow


@dataclasses.dataclass
class Box:
    tensor: torch.Tensor


class Model(nn.Module):
    def __init__(self, checkpointed=False):
        super().__init__()
        torch.manual_seed(0)
        self.layers, self.checkpointed = nn.ModuleList(nn.Linear(4, 4) for _ in range(2)), checkpointed

    def body(self, x):
        for layer in self.layers:
            x = layer(x).sin()
            npu_probe.save("h", x)
        nest = {
            "box": Box(x * 2),
            "mixed": [x.argmax(), 3, "text"],
            "shape": x.shape,
            "array": np.arange(3),
            "it": self,
        }
        npu_probe.save("nest", nest, backward=False)
        npu_probe.save("weight", self.layers[0].weight)
        npu_probe.save("number", 2.5)
        return x * x

    def forward(self, x):
        return checkpoint(self.body, x, use_reentrant=False) if self.checkpointed else self.body(x)


def step(model):
    model.zero_grad()
    output = model(torch.linspace(-1, 1, 20).view(5, 4))
    output.sum().backward()
    return [output, *(each.grad for each in model.parameters())]


def saved(folder):
    return {r.name: r for r in find(npu_probe.load(folder), kind="value") if not r.recomputed}


@pytest.fixture(autouse=True)
def fresh_compiler():
    torch._dynamo.reset()


def assert_like_eager(tmp_path, checkpointed=False):
    with npu_probe.capture(model := Model(checkpointed), tmp_path / "eager", level="debug"):
        step(model)
    found, expected = saved(tmp_path / "run"), saved(tmp_path / "eager")
    assert set(found) == set(expected) == {"h", "h#1", "nest", "weight", "number", "h:grad", "h:grad#1", "weight:grad"}
    for name, record in expected.items():
        assert (found[name].arguments, found[name].source, found[name].phase) == (
            record.arguments,
            record.source,
            record.phase,
        )
        torch.testing.assert_close(*({v.path: v.tensor() for v in each.outputs} for each in (found[name], record)))


@pytest.mark.parametrize(
    ("backend", "dynamic", "checkpointed"),
    [("eager", False, False), ("aot_eager", True, False), ("aot_eager", False, True), ("inductor", False, False)],
)
@needs_graph_taps
def test_one_graph_serves_with_and_without_a_probe(tmp_path, backend, dynamic, checkpointed):
    counter, model = CompileCounterWithBackend(backend), Model(checkpointed)
    compiled = torch.compile(model, backend=counter, fullgraph=True, dynamic=dynamic)
    plain = step(compiled)
    with npu_probe.capture(model, tmp_path / "run", level="debug"):
        torch.testing.assert_close(step(compiled), plain, rtol=0, atol=0)
    assert (counter.frame_count, len(model.layers[0].weight._backward_hooks or ())) == (1, 0)
    assert_like_eager(tmp_path, checkpointed)


@pytest.mark.parametrize("inner", ["aot_eager", "inductor"])
@needs_graph_taps
def test_with_our_backend(tmp_path, inner):
    options = {"dump_path": tmp_path / "run", "inner": inner}
    step(torch.compile(Model(), backend="npu_probe", fullgraph=True, options=options))
    for probe in list(npu_probe.Probe.open_probes):
        probe.close()
    assert_like_eager(tmp_path)
    with npu_probe.capture(model := Model(), tmp_path / "mix"):
        step(model)
    assert npu_probe.compare(tmp_path / "run", tmp_path / "mix").verdict in ("identical", "rounding")


@needs_graph_taps
def test_the_method_vmap_and_a_graph_break(tmp_path):
    def inner(row):
        probe.save("rows", row)
        return row + 1

    def function(x):
        y = torch.vmap(inner)(x)
        torch._dynamo.graph_break()
        probe.save("after", y)
        return y * 3

    with npu_probe.capture(tmp_path, level="debug") as probe:
        torch.compile(function, backend="aot_eager")(torch.ones(2, 3, requires_grad=True)).sum().backward()
    sums = {name: record.outputs[0].tensor().sum() for name, record in saved(tmp_path).items()}
    assert sums == {"rows": 6, "after": 12, "after:grad": 18}


def test_an_exported_program_holds_nothing_of_ours():
    assert "npu_probe.save" not in torch.export.export(Model(), (torch.ones(2, 4),), strict=True).graph_module.code


def test_a_backend_that_cannot_call_python_gets_a_plain_graph():
    def backend(graph, inputs):
        assert "save" not in graph.code
        return graph

    backend.__module__ = "torchair.npu_fx_compiler"
    with pytest.warns(npu_probe.ProbeWarning, match="cannot call Python"):
        step(torch.compile(Model(), backend=backend, fullgraph=True))


def test_a_stage_in_compiled_code_says_that_it_is_not_seen(tmp_path):
    def function(x):
        with probe.stage("s"):
            probe.save("x", x)
            return x + 1

    with npu_probe.capture(tmp_path, level="debug") as probe, pytest.warns(npu_probe.ProbeWarning, match="no record"):
        torch.compile(function, backend="aot_eager", fullgraph=True)(torch.ones(1))


def test_a_parameter_that_is_saved_in_each_micro_batch_has_one_gradient_in_each(tmp_path):
    with npu_probe.capture(model := Model(), tmp_path, level="debug"):
        for _ in range(3):
            step(model)
    assert [name for name in saved(tmp_path) if name.startswith("weight:")] == [
        "weight:grad",
        "weight:grad#1",
        "weight:grad#2",
    ]


@pytest.mark.parametrize("kind", ["cond", "region"])
@needs_graph_taps
def test_a_subgraph_that_cannot_hold_it_keeps_its_gradient(tmp_path, kind):
    def body(x):
        npu_probe.save("inside", x)
        return x.sin()

    region = torch.compiler.nested_compile_region(body)

    def function(x):
        npu_probe.save("outside", x)
        return x + (torch.cond(x.sum() > 0, body, lambda x: x.cos(), (x,)) if kind == "cond" else region(x))

    x = torch.ones(2, requires_grad=True)
    with npu_probe.capture(tmp_path, level="debug"), pytest.warns(npu_probe.ProbeWarning, match="cannot hold it"):
        torch.compile(function, backend="aot_eager", fullgraph=True)(x).sum().backward()
    torch.testing.assert_close(x.grad, 1 + x.cos())
    assert set(saved(tmp_path)) == {"outside", "outside:grad"}


@needs_graph_taps
def test_inside_a_compiled_autograd_function(tmp_path):
    class Double(torch.autograd.Function):
        @staticmethod
        def forward(ctx, x):
            npu_probe.save("x", x)
            return 2 * x

        @staticmethod
        def backward(ctx, grad):
            return 2 * grad

    with npu_probe.capture(tmp_path, level="debug"):
        torch.compile(lambda x: Double.apply(x), backend="aot_eager", fullgraph=True)(torch.ones(2, requires_grad=True))
    assert set(saved(tmp_path)) == {"x"}


def test_odd_values(tmp_path):
    x = torch.ones(2, requires_grad=True)
    with npu_probe.capture(tmp_path, level="debug"):
        for _ in range(2):
            npu_probe.save("leaf", x)
            used, unused = (x * 2).chunk(2)
            npu_probe.save("unused", unused)
            used.sum().backward()
        npu_probe.save("nest", {"a.b": 5, "a": {"b": float("nan")}})
    found = saved(tmp_path)
    assert [name for name in found if ":" in name] == ["leaf:grad", "leaf:grad#1"]
    assert (len(found["nest"].arguments), npu_probe.load(tmp_path).complete, invoke("nan", tmp_path).exit_code) == (
        2,
        True,
        1,
    )
