import pytest
import torch

from tests.compiled import support
from tests.compiled.support import MLP, assert_blames, assert_healthy, flushed, llama, probed
from tests.support import needs_graph_taps, only

pytestmark = [pytest.mark.slow, needs_graph_taps]


def compiled_run(dtype, folder, layers=2, **options):
    torch._dynamo.reset()
    model, run = llama(dtype, layers)
    results = run(probed(model, folder, fullgraph=True, **options))
    return results, flushed(folder)


def eager_run(dtype, record, layers=2):
    model, run = llama(dtype, layers)
    return record(model, lambda: run(model))


# Fusion across layers shows in the bits of half precision, so only that case pays for a second layer.
@pytest.mark.parametrize(
    ("dtype", "layers"), [pytest.param(torch.float32, 1, marks=pytest.mark.exhaustive), (torch.bfloat16, 2)], ids=str
)
def test_inductor_keeps_its_bits_and_agrees_with_eager(dtype, layers, tmp_path, record):
    model, run = llama(dtype, layers)
    plain = run(torch.compile(model, fullgraph=True))
    results, dump = compiled_run(dtype, tmp_path / "good", layers)
    assert all(map(torch.equal, plain, results))
    assert dump.complete
    assert {(r.kind, r.phase) for r in dump.records()} == {
        (kind, phase) for kind in ("module", "op") for phase in ("forward", "backward")
    }
    projection = f"model.layers.{layers - 1}.mlp.up_proj"
    product = only(dump, "aten.mm", module=projection, phase="forward")
    assert "modeling_llama.py" in product.source and "self.up_proj" in product.code
    assert product.inputs[1].name == f"{projection}.weight"
    assert product.parent.arguments["out_features"] == 128
    eager = eager_run(dtype, record, layers)
    assert any("between two taps" in note for note in assert_healthy(dump, eager).notes)


@pytest.mark.parametrize(
    "inner",
    [pytest.param(support.gelu_then_inductor, marks=pytest.mark.exhaustive), support.gelu_then_forward],
    ids=["fused", "unfused"],
)
@torch.no_grad()  # a backward graph would double the time to compile
def test_a_miscompile_of_the_dynamo_graph(inner, tmp_path, record):
    model, _ = llama(torch.bfloat16)
    ids = torch.randint(256, (2, 32))
    probed(model, tmp_path / "bad", fullgraph=True, inner=inner)(ids)
    assert_blames(flushed(tmp_path / "bad"), record(model, lambda: model(ids)), MLP)


def test_backends_that_do_not_fuse(tmp_path, record):
    dtype = torch.bfloat16
    eager = eager_run(dtype, record)
    _, good = compiled_run(dtype, tmp_path / "good", inner="aot_eager")
    assert_healthy(good, eager)
    _, bad = compiled_run(dtype, tmp_path / "bad", inner=support.gelu_in_aten)
    assert_blames(bad, eager, MLP)
    assert_blames(bad, good, MLP)
