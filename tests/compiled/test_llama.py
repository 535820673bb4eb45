import pytest
import torch

from tests.compiled import support
from tests.compiled.support import MLP, assert_blames, assert_healthy, flushed, llama, probed
from tests.support import only

pytestmark = pytest.mark.slow


def compiled_run(dtype, folder, **options):
    torch._dynamo.reset()
    model, run = llama(dtype)
    results = run(probed(model, folder, fullgraph=True, **options))
    return results, flushed(folder)


def eager_run(dtype, record):
    model, run = llama(dtype)
    return record(model, lambda: run(model))


@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16], ids=str)
def test_inductor_keeps_its_bits_and_agrees_with_eager(dtype, tmp_path, record):
    model, run = llama(dtype)
    plain = run(torch.compile(model, fullgraph=True))
    results, dump = compiled_run(dtype, tmp_path / "good")
    assert all(map(torch.equal, plain, results))
    assert dump.complete
    assert {(r.kind, r.phase) for r in dump.records()} == {
        (kind, phase) for kind in ("module", "op") for phase in ("forward", "backward")
    }
    product = only(dump, "aten.mm", module=f"{MLP}.up_proj", phase="forward")
    assert "modeling_llama.py" in product.source and "self.up_proj" in product.code
    assert product.inputs[1].name == f"{MLP}.up_proj.weight"
    assert product.parent.arguments["out_features"] == 128
    eager = eager_run(dtype, record)
    assert any("between two taps" in note for note in assert_healthy(dump, eager).notes)


@torch.no_grad()  # a backward graph would double the time to compile
def test_a_miscompile_inside_a_fused_region(tmp_path, record):
    model, _ = llama(torch.bfloat16)
    ids = torch.randint(256, (2, 32))
    probed(model, tmp_path / "bad", fullgraph=True, inner=support.gelu_then_inductor)(ids)
    assert_blames(flushed(tmp_path / "bad"), record(model, lambda: model(ids)), MLP)


def test_backends_that_do_not_fuse(tmp_path, record):
    dtype = torch.bfloat16
    eager = eager_run(dtype, record)
    _, good = compiled_run(dtype, tmp_path / "good", inner="aot_eager")
    assert_healthy(good, eager)
    for inner in (support.gelu_then_forward, support.gelu_in_aten):
        _, bad = compiled_run(dtype, tmp_path / inner.__name__, inner=inner)
        assert_blames(bad, eager, MLP)
        assert_blames(bad, good, MLP)
