"""Dumps that are damaged, older or newer."""

import json
import shutil

import pytest
import torch

import npu_probe
from npu_probe.errors import DumpError
from npu_probe.storage import files
from tests.storage.support import cut, edit_header, read_saved, write_dump
from tests.support import ROOT, only

FORMAT_1 = ROOT / "tests" / "data" / "format1"


def ids_by_step(dump):
    run = npu_probe.load(dump)
    return {step: [record.id for record in run.records(step)] for step in run.steps}


@pytest.fixture
def segmented(tmp_path, monkeypatch):
    """Each segment holds a few steps, and most begin in the middle of one."""
    monkeypatch.setattr(files, "SEGMENT_BYTES", 60_000)
    monkeypatch.setattr(files, "_LINES_PER_WRITE", 7)
    return write_dump(tmp_path, steps=12, task="tensor")


def test_steps_are_whole_across_segments(segmented):
    assert len(list(segmented.glob("rank0/records/*"))) > 2
    run = npu_probe.load(segmented)
    assert len({len(list(run.records(step))) for step in run.steps[1:]}) == 1
    assert read_saved(run) and run.complete and not run.warnings


@pytest.mark.parametrize("damage", [cut, lambda path: path.unlink()], ids=["cut", "deleted"])
@pytest.mark.parametrize("name", ["records/00000.jsonl", "records/00001.jsonl", "index.jsonl"])
def test_a_damaged_file_loses_records_and_misplaces_none(segmented, name, damage):
    whole = ids_by_step(segmented)
    damage(segmented / "rank0" / name)
    assert not npu_probe.load(segmented).complete
    left = ids_by_step(segmented)
    assert all(set(left[step]) <= set(whole[step]) for step in whole)
    assert left[11] == whole[11]
    assert (left == whole) == (name == "index.jsonl")


@pytest.mark.parametrize("damage", [cut, lambda path: path.unlink()], ids=["cut", "deleted"])
def test_a_damaged_tensor_file_is_named(tmp_path, damage):
    damage(write_dump(tmp_path, task="tensor") / "rank0/tensors/00000.safetensors")
    run = npu_probe.load(tmp_path)
    assert not run.complete and "00000.safetensors" in run.warnings[0]
    with pytest.raises(DumpError, match=r"00000\.safetensors is missing or damaged"):
        read_saved(run)


def test_a_changed_byte_of_a_tensor_is_noticed(tmp_path):
    path = write_dump(tmp_path, task="tensor") / "rank0/tensors/00000.safetensors"
    data = bytearray(path.read_bytes())
    data[-1] ^= 1
    path.write_bytes(data)
    with pytest.raises(DumpError, match="bytes have changed"):
        read_saved(npu_probe.load(tmp_path))


def test_a_garbled_line_shows_once_it_is_read(tmp_path):
    path = write_dump(tmp_path) / "rank0/records/00000.jsonl"
    path.write_bytes(path.read_bytes().replace(b'"kind"', b"\xff\0\0\0\0\0", 1))
    run = npu_probe.load(tmp_path)
    assert list(run.records())
    assert not run.complete and "damaged lines" in run.warnings[0]


def test_unknown_fields_and_kinds_are_ignored(tmp_path):
    write_dump(tmp_path, steps=1)
    before = ids_by_step(tmp_path)
    edit_header(tmp_path, later={"x": 1})
    hologram = {"type": "call", "id": 10**6, "kind": "hologram", "phase": "forward", "module": "", "op": "x"}
    for name, added in (("index.jsonl", []), ("records/00000.jsonl", [hologram])):
        path = tmp_path / "rank0" / name
        first, *rest = (json.loads(text) | {"later": [1]} for text in path.read_text().splitlines())
        for line in rest:
            line.get("summary", {})["later"] = 1
        path.write_text("".join(json.dumps(line) + "\n" for line in [first, {"type": "later"}, *added, *rest]))
    run = npu_probe.load(tmp_path)
    assert {0: [record.id for record in run.records()]} == before
    assert run.complete and not run.warnings


def test_a_dump_of_format_1_opens_whole(tmp_path):
    """Never record this dump again: it stands for those that users keep."""
    run = npu_probe.load(shutil.copytree(FORMAT_1, tmp_path / "moved"))
    assert (run.header().version, run.ranks, run.steps) == (1, [0], [0, 1])
    for step in run.steps:
        module, product, view, write = records = [only(run, op, step=step) for op in ("Tiny", "mul", "t.d", "add_")]
        expected = (torch.tensor([[1.0, 2, 3], [4, 5, 6]]) + step) * 2
        assert [record.id for record in run.records(step)] == [record.id for record in (*records[1:], module)]
        assert (module.kind, module.arguments["scale"], product.source) == ("module", 2, "model.py:5")
        assert torch.equal(product.outputs[0].tensor(), expected)
        assert (view.outputs[0].stride, view.inputs[0].producer) == ((1, 3), product.name)
        assert torch.equal(view.outputs[0].tensor(), expected.t())
        assert write.inputs[0].written and write.parent.name == module.name
        assert torch.equal(write.inputs[0].tensor(), expected.t())
        result = module.outputs[0]
        assert torch.equal(result.tensor(), expected.t() + 1)
        assert (result.producer, result.min, result.max) == (write.name, 3 + 2 * step, 13 + 2 * step)
    assert run.complete and not run.warnings


def test_summaries_of_format_1_still_compare_with_new_ones(record):
    old = only(npu_probe.load(FORMAT_1), "mul", step=0).outputs[0]
    new = only(record(None, old.tensor().clone), "clone").outputs[0]
    assert (new.fingerprint, new.content.summary.sketch) == (old.fingerprint, old.content.summary.sketch)


def test_a_header_beyond_the_limits_is_refused(tmp_path):
    edit_header(write_dump(tmp_path), world_size=2**20)
    assert npu_probe.load(tmp_path).warnings[-1].endswith("31, 32] and 1,048,543 more.")
    edit_header(tmp_path, world_size=10**12)
    with pytest.raises(DumpError, match="world size"):
        npu_probe.load(tmp_path)
    (tmp_path / "rank0" / "run.json").write_text("[" * 10**6)
    with pytest.raises(DumpError, match="damaged"):
        npu_probe.load(tmp_path)
