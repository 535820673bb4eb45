"""`noise`, `map`, `exact`, the choice of steps and ranks, and the options for a second capture."""

import json
import shutil

import pytest
import torch
from torch import nn

import npu_probe
from npu_probe import ProbeError, assert_close, compare
from tests.report.support import Apply, dump, invoke, model_of

SIZES = [5e-6 * 1.4**power for power in range(14)]  # one of them lands near the limit, wherever that is


def nested(blocks, attention, function=torch.tanh):
    torch.manual_seed(0)
    model = nn.Sequential()
    model.add_module(blocks, nn.Sequential(*(model_of(f, ("in", attention, "out")) for f in (torch.tanh, function))))
    return model


@pytest.fixture(scope="module")
def renamed(tmp_path_factory):
    folder = tmp_path_factory.mktemp("renamed")
    dump(folder / "reference", nested("h", "attn"))
    dump(folder / "same", nested("layers", "注意"))
    dump(folder / "wrong", nested("layers", "注意", torch.sin))
    return folder


@pytest.mark.parametrize(
    ("name", "text"),
    [
        ("map.json", '{"layers": "h", "layers.*.注意": "h.*.attn"}'),
        ("map.yaml", 'layers: h\n"*.注意": "*.attn"'),
        ("map.toml", 'layers.0 = "h.0"\nlayers.1 = "h.1"\n"*.注意" = "*.attn"'),
    ],
)
def test_a_map_pairs_renamed_modules(renamed, tmp_path, name, text):
    file = tmp_path / name
    file.write_text(text, encoding="utf-8")
    result = assert_close(renamed / "same", renamed / "reference", map=file)
    assert result.verdict == "identical" and not result.notes
    assert result.coverage.total - result.coverage.paired == (4 if name == "map.toml" else 0)  # `layers` itself
    done = invoke("compare", renamed / "wrong", renamed / "reference", "--map", file, "--json")
    assert [culprit["module"] for culprit in json.loads(done.output)["culprits"]] == ["layers.1.注意"]


def test_an_entry_that_matches_nothing_is_reported(renamed):
    notes = compare(renamed / "same", renamed / "reference", map={"h": "layers", "layer": "h"}).notes
    assert "go on the left" in notes[0] and notes[1].endswith("the target has no 'layer'.")


def test_a_map_can_shift_names_and_add_a_wrapper(tmp_path):
    target = dump(tmp_path / "a", model_of(torch.sin, ("0", "2", "3")))
    model = model_of(names=("0", "1", "3"))
    model.add_module("2", nn.Identity())
    assert compare(target, dump(tmp_path / "b", model), map={"2": "1"}).culprits[0].module == "2"
    wrapped = dump(tmp_path / "c", nn.Sequential(model_of(names=("0", "2", "3"))))
    assert compare(wrapped, target, map={"0": ""}).culprits[0].module == "0.2"
    assert compare(target, wrapped, map={"": "0"}).culprits[0].module == "2"


@pytest.mark.parametrize(
    ("flags", "message"),
    [
        ({"map": {"a.*": "b"}}, "same number of"),
        ({"map": {"a": "c", "b": "c"}}, "both pair with"),
        ({"map": {"a": [["b"]]}}, "path of a module"),
        ({"map": {"a, b": ["c", "d"]}}, "one module on one side"),
        ({"map": {}}, "no entries"),
        ({"map": "absent.json"}, "Cannot read"),
        ({"steps": "first"}, "`steps` cannot be"),
        ({"steps": [0, 7]}, "no step 7 in the target. It has 0"),
        ({"reference_ranks": 1}, "no rank 1 in the reference"),
        ({"exact": True, "noise": "any"}, "only one of them"),
    ],
)
def test_bad_flags_are_refused(renamed, flags, message):
    with pytest.raises(ProbeError, match=message):
        compare(renamed / "same", renamed / "reference", **flags)


def test_steps_are_chosen_on_each_side(tmp_path):
    target = dump(tmp_path / "a", model_of(), seeds=(9, 0, 1, 8))
    reference = dump(tmp_path / "b", model_of(), seeds=(0, 1, 1))
    assert compare(target, reference, steps=0).verdict == "diverged"
    assert assert_close(target, reference, steps=2).verdict == "identical"
    done = invoke("compare", target, reference, "--steps", "1-2", "--reference-steps", "0,1")
    assert done.exit_code == 0 and "Step 1, 2 was compared with the reference's 0, 1" in done.output
    result = compare(target, reference, steps="1-3", reference_steps=[0, 1])
    assert (result.verdict, result.gaps) == ("inconclusive", ["Only the target has step 3."])
    with pytest.raises(ProbeError, match="--reference-steps"):
        compare(target, reference, steps=3)


def as_ranks(folder, *functions):
    for rank, function in enumerate(functions):
        single = dump(folder.with_name(f"{folder.name}-{rank}"), model_of(function))
        header = shutil.copytree(single / "rank0", folder / f"rank{rank}") / "run.json"
        changes = {"rank": rank, "world_size": len(functions), "run_id": "one"}
        header.write_text(json.dumps(json.loads(header.read_text()) | changes))
    return folder


def test_ranks_are_chosen_on_each_side(tmp_path):
    target = as_ranks(tmp_path / "a", torch.tanh, torch.sin, torch.cos)
    reference, single = as_ranks(tmp_path / "b", torch.tanh, torch.cos), as_ranks(tmp_path / "c", torch.sin)
    assert compare(target, reference, ranks=0).verdict == "identical"
    assert compare(target, reference, ranks=1).culprits[0].rank == 1
    assert compare(target, reference, ranks="0,2", reference_ranks="0-1", workers=2).verdict == "identical"
    assert compare(target, single, ranks=1).verdict == "identical"


def train(folder, dtype, scale=1.0):
    model = model_of()
    model.last.weight.data *= scale
    optimizer, x = torch.optim.SGD(model.parameters(), 0.1), torch.randn(4, 8)
    with npu_probe.capture(model, folder, step_on="optimizer"):
        for _ in range(3):
            with torch.autocast("cpu", dtype, enabled=dtype != torch.float32):
                loss = (model(x).float() * 3).square().mean()
            optimizer.zero_grad()
            loss.backward()
            optimizer.step()
    return folder


def test_steps_left_out_excuse_their_rounding_but_not_their_bugs(tmp_path):
    reference = train(tmp_path / "fp32", torch.float32)
    assert compare(train(tmp_path / "bf16", torch.bfloat16), reference, steps=2).verdict == "rounding"
    result = compare(train(tmp_path / "wrong", torch.float32, scale=1.5), reference, steps=2)
    assert result.culprits[0].step == 2 and "already in step 0" in result.notes[0]


def jittered(size, seed):
    factors = 1 + size * torch.randn(4, 8, generator=torch.Generator().manual_seed(seed))
    return lambda x: torch.tanh(x) * factors


def test_exact_blames_the_first_bit(tmp_path):
    target, reference = (dump(tmp_path / str(n), model_of(jittered(2e-7, n)), level="L0") for n in range(2))
    assert assert_close(target, reference).verdict == "rounding"
    assert invoke("compare", reference, reference, "--exact").exit_code == 0
    with pytest.raises(AssertionError, match="part in middle"):
        assert_close(target, reference, exact=True)


def test_noise_excuses_its_own_size_and_no_more(tmp_path):
    sizes = (1e-3, 1e-3, 1e-3, 0.1)
    reference, noise, target, wrong = (
        dump(tmp_path / str(n), model_of(jittered(size, n)), level="L0") for n, size in enumerate(sizes)
    )
    assert compare(target, reference).verdict == "diverged"
    assert invoke("compare", target, reference, "--noise", noise).exit_code == 0
    assert compare(wrong, reference, noise=noise).culprits[0].module == "middle"
    with pytest.raises(ProbeError, match="the target itself"):
        compare(wrong, reference, noise=wrong)
    with pytest.raises(ProbeError, match="has no step 0"):
        compare(target, reference, noise=dump(tmp_path / "late", model_of(), seeds=(0, 1), steps=1))


def test_a_close_call_prints_options_that_settle_it(tmp_path):
    def run(name, size, module, **options):
        model = nn.Sequential()
        model.add_module("other", nn.Linear(8, 8, bias=False))
        nn.init.eye_(model.other.weight)
        model.add_module(module, Apply(jittered(size, 0)))
        return dump(tmp_path / name, model, seeds=(0, 1), level="L0", phases="forward", **options)

    reference, names = run("reference", 0.0, "theirs"), {"mine[0]": "theirs"}
    results = ((size, compare(run(str(size), size, "mine[0]"), reference, map=names)) for size in SIZES)
    size, result = next(pair for pair in results if pair[1].recapture)
    assert "tensors=['theirs']" in " ".join(result.notes)
    target = run("target again", size, "mine[0]", **result.recapture["target"])
    again = compare(target, run("reference again", 0.0, "theirs", **result.recapture["reference"]), map=names)
    assert not again.recapture and not again.gaps
    saved = {r.module for r in npu_probe.load(target).records() if r.module and r.inputs[0].content.saved}
    assert saved == {"mine[0]"}
