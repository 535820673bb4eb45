"""A tiny Llama, run eagerly or compiled, and inner backends that miscompile it."""

import torch
import torch.nn.functional as F
from functorch.compile import make_boxed_func
from torch._dynamo.backends.common import aot_autograd
from torch._inductor.compile_fx import compile_fx

import npu_probe
from tests.cases.planted import Case

MLP = "model.layers.1.mlp"


def llama(dtype, layers=2):
    model, _ = Case(()).prepare("reference")
    model.model.layers = model.model.layers[:layers]
    model.to(dtype)
    ids = torch.randint(256, (2, 32))

    def run(called):
        out = called(input_ids=ids, labels=ids)
        out.loss.backward()
        return [out.logits, *(parameter.grad for parameter in model.parameters())]

    return model, run


def probed(model, folder, fullgraph=False, dynamic=None, **options):
    options = {"dump_path": folder, **options}
    return torch.compile(model, backend="npu_probe", fullgraph=fullgraph, dynamic=dynamic, options=options)


def flushed(folder):
    npu_probe.flush()
    return npu_probe.load(folder)


def assert_healthy(first, second):
    for pair in ((first, second), (second, first)):
        result = npu_probe.compare(*pair)
        assert result.verdict in ("identical", "rounding"), (result.culprits, result.gaps)
    return result


def assert_blames(first, second, module, phase="forward"):
    for pair in ((first, second), (second, first)):
        result = npu_probe.compare(*pair)
        assert result.verdict == "diverged"
        assert f"{result.culprits[0].module}.".startswith(f"{module}."), result.culprits
        assert result.culprits[0].phase == phase


def swap(graph, old, new):
    """In the second layer."""
    node = [node for node in graph.graph.nodes if node.target is old][1]
    with graph.graph.inserting_after(node):
        node.replace_all_uses_with(graph.graph.call_function(new, node.args))
    graph.graph.erase_node(node)
    graph.recompile()
    return graph


def boxed(graph, _):
    return make_boxed_func(graph.forward)


def gelu_then_forward(graph, _):
    return swap(graph, F.silu, F.gelu).forward


def gelu_then_inductor(graph, inputs):
    return compile_fx(swap(graph, F.silu, F.gelu), inputs)


def gelu_in_aten(graph, inputs):
    def forward(aten, _):
        return boxed(swap(aten, torch.ops.aten.silu.default, torch.ops.aten.gelu.default), _)

    return aot_autograd(fw_compiler=forward, bw_compiler=boxed)(graph, inputs)


def translating(graph, _):
    """Like a vendor's graph engine: it knows only ATen, and its result is not the graph's own code."""
    assert not [node for node in graph.graph.nodes if "npu_probe" in str(node.target)]
    return make_boxed_func(lambda *arguments: graph(*arguments))
