"""`Culprit.where`: the ranges of indices that hold an error."""

import csv
import json
import random

import pytest
import torch
from safetensors.torch import save_file
from torch import nn

import npu_probe
from npu_probe.analysis.explain import differences, where
from npu_probe.storage.arrays import CHUNK
from tests.cases import ports
from tests.cases import token_layouts as layouts
from tests.layouts.token_support import inside
from tests.report import scenes
from tests.report.support import Apply, invoke

pytestmark = pytest.mark.filterwarnings("ignore::FutureWarning")
SHAPE = 2, 8, 64, 8


def at(*index, change=lambda x: x * 3 + 1):
    def bug(x):
        x = x.clone()
        x[index] = change(x[index])
        return x

    return bug


def filled(number):
    return lambda x: torch.full_like(x, number)


ALL = slice(None)
LAST_TOKENS = at(ALL, ALL, slice(-3, None))


@pytest.fixture
def compare(tmp_path):
    """A module with a bug in bfloat16, behind three that add rounding, against the right one in float32."""

    def compare(bug, right=lambda x: x * 1, shape=SHAPE, dtype=torch.bfloat16, exact=False, **options):
        for name, function in (("target", bug), ("reference", right)):
            torch.manual_seed(0)
            width = shape[-1]
            model = nn.Sequential(nn.Linear(width, width), nn.Tanh(), nn.Linear(width, width), Apply(function))
            kind = dtype if name == "target" else torch.float32
            model, x = model.to(kind), torch.randn(shape).to(kind)
            with npu_probe.capture(
                model, tmp_path / name, overwrite=True, **{"task": "tensor", "level": "L0"} | options
            ):
                model(x)
        return npu_probe.compare(tmp_path / "target", tmp_path / "reference", exact=exact)

    return compare


def parts(result):
    """The ranges of the first culprit, in the dimensions that are not wrong throughout."""
    assert result.culprits and result.culprits[0].where, str(result)
    return {extent.name: extent.ranges for extent in result.culprits[0].where if extent.is_part}


@pytest.mark.parametrize("level", ["L0", "mix"])
def test_the_last_tokens_are_named_in_the_result_the_verdict_and_the_json(compare, tmp_path, level):
    result = compare(LAST_TOKENS, level=level)
    assert [each.ranges for each in result.culprits[0].where] == [((0, 1),), ((0, 7),), ((61, 63),), ((0, 7),)]
    assert "where     dim 2: 61-63 of 64, in " in str(result) and "[2, 8, 64, 8]" in str(result)
    data = json.loads(invoke("compare", tmp_path / "target", tmp_path / "reference", "--json").output)
    assert data["culprits"][0]["where"][2] == {"name": "dim 2", "size": 64, "ranges": [[61, 63]], "count": 3}


def test_a_wrong_slice_is_placed_in_the_tensor_that_it_is_written_to(compare):
    def scaled(factor):
        return at(ALL, ALL, slice(-3, None), change=lambda x: x * factor)

    result = compare(scaled(3.0), right=scaled(1.0), level="mix")
    assert result.culprits[0].op == "aten.mul.Tensor" and parts(result) == {"dim 2": ((61, 63),)}


def test_the_small_gradient_of_a_written_slice_is_no_second_culprit(tmp_path):
    """Autograd cuts it out with `as_strided`, and it holds a large share of the error that the whole has inherited."""
    for name, factor in (("target", 2.0), ("reference", 1.0)):
        torch.manual_seed(0)
        model = nn.Sequential(*map(scenes.CausalAttention, (1.0, factor, 1.0)))
        with npu_probe.capture(model, tmp_path / name, task="tensor"):
            model(torch.randn(2, 64, 64) * 3).square().mean().backward()
    result = npu_probe.compare(tmp_path / "target", tmp_path / "reference", csv=tmp_path / "calls.csv")
    rows = csv.DictReader((tmp_path / "calls.csv").read_text("utf-8-sig").splitlines())
    assert {row["call_result"] for row in rows if row["name"] == "2:aten.as_strided.default:backward#2"} == {"within"}
    assert [culprit.name for culprit in result.culprits] == ["1:aten.mul.Tensor:forward"]
    assert parts(result) == {"dim 2": ((61, 63),)}


def test_rows_that_span_chunks_are_summed_whole(compare, monkeypatch):
    monkeypatch.setattr(differences, "MOST_CELLS", 2000)
    rows = CHUNK // 300 + 5
    assert parts(compare(at(CHUNK // 300, slice(-20, None)), shape=(rows, 300))) == {"dim 0": ((CHUNK // 300,) * 2,)}


CASES = {
    "one head's tokens": (at(1, 3, slice(10, 40)), {"dim 0": ((1, 1),), "dim 1": ((3, 3),), "dim 2": ((10, 39),)}),
    "ranges of other sizes": (
        lambda x: at(ALL, ALL, [5, 6], change=lambda x: x * 1e4)(at(ALL, ALL, [61, 62], change=lambda x: x * 1.5)(x)),
        {"dim 2": ((5, 6), (61, 62))},
    ),
    "a large error beside a small one": (
        lambda x: at(ALL, 1, slice(5, 10), change=lambda x: x * 30)(
            at(ALL, 6, slice(20, 60), change=lambda x: x * 1.3)(x)
        ),
        {"dim 1": ((1, 1), (6, 6)), "dim 2": ((5, 9), (20, 59))},
    ),
    "one NaN": (
        at(1, 2, 3, 4, change=filled(torch.nan)),
        {"dim 0": ((1, 1),), "dim 1": ((2, 2),), "dim 2": ((3, 3),), "dim 3": ((4, 4),)},
    ),
    "Inf beside an error": (
        lambda x: at(ALL, ALL, 7, change=filled(torch.inf))(LAST_TOKENS(x)),
        {"dim 2": ((7, 7), (61, 63))},
    ),
    "a mask in one run": (at(ALL, 5, change=filled(-1e9)), {"dim 1": ((5, 5),)}),
    "zeros": (at(..., slice(4, None), change=filled(0)), {"dim 3": ((4, 7),)}),
    "all zeros": (filled(0), {}),
    "a small error everywhere": (lambda x: x * 1.08, {}),
    "a head and a token": (lambda x: at(ALL, 3)(at(ALL, ALL, 9)(x)), {}),
    "everywhere, and worse in one token": (lambda x: at(ALL, ALL, 9, change=lambda x: x * 50)(x * 1.1), {}),
}


@pytest.mark.parametrize("case", CASES)
def test_ranges(compare, case):
    bug, expected = CASES[case]
    result = compare(bug)
    assert parts(result) == expected
    assert ("where     all over, in `output`" in str(result)) == (not expected)


@pytest.mark.parametrize("seed", range(12))
def test_any_box_is_found_exactly_in_rounding_noise(compare, seed):
    rng = random.Random(seed)
    shape = rng.choice([(48, 32), (3, 40, 32), (2, 4, 24, 16)])
    box = [range(size) for size in shape]
    for dim in rng.sample(range(len(shape)), rng.choice([1, 2])):
        length = max(1, shape[dim] // rng.choice([2, 3, 6]))
        box[dim] = range(start := rng.randint(0, shape[dim] - length), start + length)
    change = rng.choice([torch.neg, filled(0), lambda x: x * 2, lambda x: x + torch.randn_like(x)])
    result = compare(at(*(slice(each.start, each.stop) for each in box), change=change), shape=shape)
    assert [each.ranges for each in result.culprits[0].where] == [((each[0], each[-1]),) for each in box]


def test_many_ranges_are_counted_and_cut_short(compare):
    result = compare(at(..., slice(1, None, 2)), shape=(16, 256))
    extent = result.culprits[0].where[1]
    assert extent.count == 128 and len(extent.ranges) == where.MOST_RANGES
    assert all(any(first <= index <= last for first, last in extent.ranges) for index in range(1, 256, 2))
    assert "(128 in all) of 256" in str(result)


def test_exact_finds_one_bit(compare):
    bug = at(1, 2, change=lambda x: x.nextafter(x + 1))
    assert parts(compare(bug, shape=(16, 16), dtype=torch.float32, exact=True)) == {
        "dim 0": ((1, 1),),
        "dim 1": ((2, 2),),
    }


def test_it_says_only_what_the_dumps_tell(compare, monkeypatch):
    result = compare(LAST_TOKENS, task="statistics")
    assert result.culprits[0].where is None and "  where " not in str(result)
    assert compare(lambda x: x.transpose(1, 2)).culprits[0].where is None
    assert parts(compare(at(2), shape=(4, 8), task="statistics")) == {"dim 0": ((2, 2),)}  # its sketch is itself

    result = compare(at(ALL, 3, slice(-20, None)), task="tokens")
    assert parts(result) == {"dim 1": ((3, 3),), "dim 2": ((44, 63),)}
    assert result.culprits[0].where[3].ranges is None and "not known along dim 3" in str(result)
    monkeypatch.setattr(differences, "MOST_CELLS", 2000)
    assert [each.ranges for each in compare(LAST_TOKENS).culprits[0].where[2:]] == [((61, 63),), None]


@pytest.mark.parametrize("task", ["tensor", "tokens"])
def test_runs_with_other_layouts_count_by_sequence_and_position(record, task):
    def late(forward, x):
        return forward(x) * (3 if x.shape[1] == 1 else 1)

    model = layouts.language_model(torch.bfloat16)
    with inside(model.model.layers[1].mlp, late), torch.no_grad():
        target = record(model, lambda: layouts.decode(model, sequences=layouts.SEQUENCES[:1]), task=task, level="L0")
    with torch.no_grad():
        reference = record(model, lambda: model(layouts.SEQUENCES[0][None]), task=task, level="L0")
    result = npu_probe.compare(target, reference)
    assert parts(result) == {"position": ((9, 12),)} and "[sequence, position, 64]" in str(result)


def test_a_fused_weight_counts_by_the_rows_that_the_target_has(record):
    port, original = ports.models("serving", torch.bfloat16)
    port.decoder.blocks[1].attn.qkv_proj.weight.data[[70, 71, 100]] *= -3
    dumps = [
        record(each, lambda each=each: ports.forward(each), task="tensor", level="L0") for each in (port, original)
    ]
    result = npu_probe.compare(*dumps)
    assert parts(result) == {"dim 0": ((70, 71), (100, 100))}
    assert "in `decoder.blocks.1.attn.qkv_proj.weight` [128, 64]" in str(result)
    assert parts(npu_probe.compare(*dumps[::-1])) == {"dim 0": ((6, 7),)}


def test_a_value_that_alignment_turned_counts_as_the_target_holds_it(record):
    port, original = ports.models("attention")
    layer = next(each for name, each in original.named_modules() if name.endswith("1.linear2"))
    with inside(layer, lambda forward, x: at(slice(2, 4), 1)(forward(x))):
        dumps = [record(m, lambda m=m: ports.forward(m), task="tensor", level="L0") for m in (original, port)]
    assert parts(npu_probe.compare(*dumps)) == {"dim 0": ((2, 3),), "dim 1": ((1, 1),)}


def test_merged_ranks_count_in_the_whole(tmp_path):
    result = npu_probe.compare(*scenes.ranks(tmp_path, lambda x: at(slice(1, 3))(x.tanh())))
    assert result.culprits[0].rank == 1 and parts(result) == {"dim 0": ((5, 6),)}


def test_padded_rows_that_differ_are_no_part_of_it(record):
    def run(model):
        with torch.no_grad():
            model(
                input_ids=torch.arange(1, 25).reshape(2, 12),
                attention_mask=(torch.arange(24) > 3).reshape(2, 12).long(),
            )

    target, reference = (layouts.language_model(attention=each) for each in ("sdpa", "eager"))
    with inside(target.model.layers[1].mlp, lambda forward, x: at(ALL, 9)(forward(x))):
        dumps = [
            record(model, lambda model=model: run(model), task="tensor", level="L0") for model in (target, reference)
        ]
    assert parts(npu_probe.compare(*dumps)) == {"dim 1": ((9, 9),)}


def test_nan_says_where_in_a_single_run(record):
    model, x = Apply(torch.log), torch.ones(4, 100)
    x[2, 40:50] = -1
    output = invoke("nan", record(model, lambda: model(x), task="tensor").path).output
    assert "where     dim 0: 2 of 4; dim 1: 40-49 of 100, in `output` [4, 100]" in output
    assert "where" not in invoke("nan", record(model, lambda: model(x)).path).output


def test_checkpoints_say_where(tmp_path):
    weight, files = torch.randn(64, 32), [tmp_path / f"{name}.safetensors" for name in "ab"]
    save_file({"head.weight": at(slice(8, 16))(weight).bfloat16()}, files[0])
    save_file({"head.weight": weight}, files[1])
    assert "where     dim 0: 8-15 of 64, in `head.weight` [64, 32]" in str(npu_probe.compare(*files))
