"""`compare` on two checkpoints."""

import json

import pytest
import torch
from safetensors.torch import save_file

import npu_probe
from tests.cases import ports
from tests.report.support import invoke
from tests.support import run_script

DOWN, QKV = "model.layers.1.mlp.down_proj.weight", "decoder.blocks.1.attn.qkv_proj.weight"


def weights(name="serving", *dtypes):
    return [{key: each.clone() for key, each in model.state_dict().items()} for model in ports.models(name, *dtypes)]


@pytest.fixture
def compare(tmp_path):
    """The results in both orders."""

    def compare(mine, theirs, **flags):
        files = tmp_path / "a.safetensors", tmp_path / "b.safetensors"
        for tensors, file in zip((mine, theirs), files, strict=True):
            save_file({name: each.contiguous().clone() for name, each in tensors.items()}, file)
        return npu_probe.compare(*files, **flags), npu_probe.compare(*files[::-1], **flags)

    return compare


def blamed(result):
    return {culprit.parameter for culprit in result.culprits}


@pytest.mark.parametrize("name", ports.PORTS)
def test_a_converted_checkpoint_passes_and_says_what_was_moved(compare, name):
    for result in compare(*weights(name)):
        assert result.verdict == "identical" and "moved" in str(result), str(result)
    for result in compare(*weights(name, torch.bfloat16, torch.float16)):
        assert result.verdict == "rounding" and result.coverage.fraction == 1, str(result)


def test_differing_missing_and_renamed_tensors_are_listed_with_their_errors(compare):
    theirs = weights()[1]
    mine = {
        name.replace("model.norm", "model.last"): each for name, each in theirs.items() if "2.self_attn.o" not in name
    }
    result, other = compare(mine | {DOWN: theirs[DOWN] * 1.5}, theirs)
    pairs = {pair.reference: pair for pair in result.tensors}
    assert (pairs[DOWN].outcome, pairs[DOWN].error) == ("differs", pytest.approx(0.5))
    assert (pairs["model.norm.weight"].target, result.map) == ("model.last.weight", {"model.last": "model.norm"})
    assert blamed(result) == blamed(other) == {DOWN, "model.layers.2.self_attn.o_proj.weight"}
    assert f"differs   {DOWN}: 5.0e-01" in str(result) and "only the reference has it" in str(result)


@pytest.mark.parametrize(
    "change",
    [
        lambda each: each[torch.randperm(len(each))],
        lambda each: each.T,
        lambda each: each[:-1],
        lambda each: each.index_put((torch.tensor(3), torch.tensor(5)), torch.tensor(torch.nan)),
        lambda each: each.index_put((torch.tensor(3), torch.tensor(5)), torch.tensor(0.0)).bfloat16(),
    ],
    ids=["permuted", "transposed", "cut_short", "nan", "one_element_in_another_dtype"],
)
def test_a_tensor_that_keeps_its_name_must_keep_its_content(compare, change):
    theirs, name = weights()[1], "model.layers.1.self_attn.o_proj.weight"
    for result in compare(theirs | {name: change(theirs[name])}, theirs):
        assert blamed(result) == {name}, str(result)


def test_faults_of_a_conversion(compare):
    mine, theirs = weights()
    q, k, v = mine[QKV].split([64, 32, 32])
    first, second = (f"decoder.blocks.{number}.ln1.weight" for number in (0, 2))
    for changes in (
        {QKV: torch.cat([q, v, k])},
        {QKV: torch.randn(128, 64)},
        {first: mine[second], second: mine[first]},
    ):
        result, other = compare(mine | changes, theirs)
        assert blamed(result) == set(changes) and other.verdict == "diverged", str(result)


def test_a_list_in_a_map_fixes_the_order_of_the_parts(compare, tmp_path):
    compare(*weights())
    files = tmp_path / "a.safetensors", tmp_path / "b.safetensors"
    assert npu_probe.compare(*files, write_map=tmp_path / "map.yaml").passed
    assert npu_probe.compare(*files, map=tmp_path / "map.yaml").passed
    listed = {"decoder.blocks.*.attn.qkv_proj": [f"model.layers.*.self_attn.{name}_proj" for name in "qvk"]}
    assert QKV in blamed(npu_probe.compare(*files, map=listed))


def test_tolerances(compare):
    theirs = weights()[1]
    mine = theirs | {DOWN: theirs[DOWN] * 1.01, "step": torch.tensor(3), "empty": torch.zeros(0, 4)}
    theirs |= {"step": torch.tensor(3), "empty": torch.zeros(0, 4)}
    assert blamed(compare(mine, theirs)[0]) == {DOWN}
    assert compare(mine, theirs, rtol=0.02)[0].passed and compare(mine, theirs, accept="*.mlp")[0].passed
    assert not compare(theirs | {DOWN: theirs[DOWN].half()}, theirs, exact=True)[0].passed


def test_a_folder_of_shards_without_its_tied_weight_and_without_torch(tmp_path):
    model = ports.models("new_and_tied", torch.bfloat16).original
    model.save_pretrained(tmp_path / "shards", max_shard_size="50KB")
    save_file(
        {name: each.clone() for name, each in model.state_dict().items()}, tmp_path / "shards/consolidated.safetensors"
    )
    source = """
        import sys, npu_probe
        print(npu_probe.compare("shards", "shards/consolidated.safetensors"), "torch" in sys.modules)
    """
    said = run_script(tmp_path, source).stdout
    assert said.startswith("IDENTICAL") and "tied      lm_head.weight" in said and said.endswith("False\n")
    done = invoke("compare", tmp_path / "shards", tmp_path / "shards", "--json")
    assert done.exit_code == 0 and len(json.loads(done.output)["tensors"]) == 29
    next((tmp_path / "shards").glob("model-00002*")).unlink()
    assert "missing or damaged" in invoke("compare", tmp_path / "shards", tmp_path / "shards").output


@pytest.mark.parametrize(
    ("name", "flags", "message"),
    [
        ("cut.safetensors", {}, "missing or damaged"),
        ("model.bin", {}, "are not opened"),
        ("dump", {}, "is no checkpoint"),
        ("good.safetensors", {"steps": 0}, "is for runs"),
    ],
)
def test_what_cannot_be_compared_is_refused(tmp_path, name, flags, message):
    save_file({"weight": torch.ones(8)}, tmp_path / "good.safetensors")
    (tmp_path / "cut.safetensors").write_bytes((tmp_path / "good.safetensors").read_bytes()[:-4])
    torch.save({}, tmp_path / "model.bin")
    with pytest.raises(npu_probe.ProbeError, match=message):
        npu_probe.compare(tmp_path / name, tmp_path / "good.safetensors", **flags)


def renamed(tensors, *pairs):
    for old, new in pairs:
        tensors = {name.replace(old, new): each for name, each in tensors.items()}
    return tensors


@pytest.mark.parametrize(
    "mixup",
    [
        [
            ("blocks.1.mlp.gate_proj", "?"),
            ("blocks.1.mlp.up_proj", "blocks.1.mlp.gate_proj"),
            ("?", "blocks.1.mlp.up_proj"),
        ],
        [("gate_proj", "?"), ("up_proj", "gate_proj"), ("?", "up_proj")],
        [
            ("blocks.1.mlp.gate_proj", "blocks.1.mlp.w3"),
            ("blocks.1.mlp.up_proj", "blocks.1.mlp.w1"),
            ("gate_proj", "w1"),
            ("up_proj", "w3"),
        ],
        [("blocks.0", "layer_1"), ("blocks.1", "layer_0"), ("blocks.2", "layer_2")],
    ],
    ids=["in_one_layer", "in_all_layers", "under_new_names", "numbers_inside_words"],
)
def test_a_tensor_under_the_name_of_another_is_no_renaming(compare, mixup):
    theirs = weights()[1]
    mine = renamed(theirs, ("model.layers", "blocks"))
    healthy = renamed(mine, ("gate_proj", "w1"), ("up_proj", "w3"), ("blocks.", "layer_"))
    assert all(result.passed for each in (mine, healthy) for result in compare(each, theirs))
    for result in compare(renamed(mine, *mixup), theirs):
        assert result.verdict == "diverged" and "equal, but" in str(result), str(result)


def test_a_tied_weight_that_was_renamed(compare):
    theirs = weights("new_and_tied")[1]
    mine = renamed(theirs, ("model.embed_tokens", "tok_embeddings"), ("lm_head", "output"))
    for each in (mine, {name: each for name, each in mine.items() if name != "output.weight"}):
        assert all(result.passed for result in compare(each, theirs))


def test_a_bias_must_go_with_the_rows_of_its_weight(compare):
    torch.manual_seed(0)
    theirs, order = {"q.weight": torch.randn(32, 24), "q.bias": torch.randn(32)}, torch.randperm(32)
    mine = {"wq.weight": theirs["q.weight"][order], "wq.bias": theirs["q.bias"][order]}
    assert all(result.passed for result in compare(mine, theirs))
    assert all(result.verdict == "diverged" for result in compare(mine | {"wq.bias": theirs["q.bias"]}, theirs))


def test_the_same_elements_in_another_shape(compare):
    weight = torch.randn(16, 4, 6)
    assert all(result.passed for result in compare({"w": weight.flatten(1)}, {"w": weight}))
    assert all(result.verdict == "diverged" for result in compare({"w": weight.view(16, 6, 4)}, {"w": weight}))


def test_integers_are_no_rounding_of_real_numbers(compare):
    weight = torch.arange(1000.0, 1016.0).bfloat16()
    assert all(result.verdict == "diverged" for result in compare({"w": weight.int() + 1}, {"w": weight}))
