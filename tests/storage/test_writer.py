import json
import threading

import pytest
import safetensors.numpy
import torch
import xxhash
from torch import nn

import npu_probe
from npu_probe.storage import files
from npu_probe.storage.writer import Writer
from npu_probe.summary.transfer import Snapshot, snapshot
from tests.storage.support import disk_bytes, write_dump
from tests.support import find, only


def test_equal_bytes_are_stored_once(tmp_path):
    model = nn.Linear(256, 256)
    with npu_probe.capture(model, tmp_path, task="tensor") as probe:
        for _ in range(5):
            model(torch.randn(1, 256))
            model.weight.clone()
            probe.step()
            probe.flush()
    assert disk_bytes(tmp_path / "rank0" / "tensors") < 1.2 * model.weight.nbytes
    assert torch.equal(only(npu_probe.load(tmp_path), "clone", step=4).outputs[0].tensor(), model.weight)


def test_bytes_that_the_index_forgot_are_stored_again(record, monkeypatch):
    monkeypatch.setattr(files, "REMEMBERED_TENSORS", 2)
    run = record(None, lambda: [torch.full([2], n % 5) for n in range(10)], task="tensor")
    assert [call.outputs[0].tensor()[0].item() for call in find(run, "full")] == [0, 1, 2, 3, 4] * 2


def test_many_small_tensors_share_few_files(record):
    run = record(None, lambda: [torch.full([2], n) for n in range(2000)], task="tensor")
    assert 0 < len(list(run.path.glob("rank0/tensors/*"))) < 100


def test_tensor_files_are_safetensors_keyed_by_hash(tmp_path):
    write_dump(tmp_path, task="tensor")
    tensors = safetensors.numpy.load_file(tmp_path / "rank0/tensors/00000.safetensors")
    assert tensors and all(xxhash.xxh3_128_hexdigest(data.tobytes()) == key for key, data in tensors.items())


def test_names_with_spaces_slashes_and_chinese(tmp_path):
    names = ["a b", "up/down", "注意力", "back\\slash", 'quote"\n']
    model = nn.Sequential()
    for name in names:
        model.add_module(name, nn.Linear(8, 8))
    run = npu_probe.load(write_dump(tmp_path / "我的 runs" / "第 1 次", steps=1, model=model, task="tensor"))
    assert [call.module for call in find(run, "Linear", kind="module", phase="forward")] == names
    assert run.complete and npu_probe.compare(run, run).verdict == "identical"
    assert {path.stem for path in run.path.rglob("*.*") if not path.stem.isdecimal()} == {"run", "index"}


def test_non_finite_numbers_are_strict_json(record):
    big = torch.full([4], 1.7e308, dtype=torch.float64)
    run = record(None, lambda: (big.clone(), torch.full([1], float("nan"))))
    for text in (run.path / "rank0/records/00000.jsonl").read_text().splitlines():
        json.loads(text, parse_constant=pytest.fail)
    assert only(run, "clone").outputs[0].norm == float("inf")
    assert str(only(run, "full").arguments["fill_value"]) == "nan"


def test_a_failed_device_keeps_the_calls_that_led_there(record, monkeypatch):
    def fail(_):
        raise RuntimeError("device lost")

    monkeypatch.setattr(Snapshot, "wait", fail)
    run = record(None, lambda: torch.ones(2) + 1, task="tensor")
    value = only(run, "add").outputs[0]
    assert (value.max, value.tensor(), run.complete) == (2, None, False)
    assert "device lost" in value.reason and len(run.warnings) == 1


@pytest.fixture
def writer(tmp_path):
    (tmp_path / "run.json").touch()
    writer = Writer(tmp_path, max_bytes=2**20, queue_bytes=4096)
    yield writer
    writer.close()


def test_a_note_made_while_closing_is_kept(writer):
    writer.put(lambda: writer.note("found late"))
    writer.close()
    assert "found late" in (writer.folder / "index.jsonl").read_text()


def test_a_copy_that_was_never_queued_holds_no_room(writer):
    def take_twice():
        for _ in range(2):
            writer.take_snapshot(40_000, lambda: snapshot(torch.zeros(10_000)))

    thread = threading.Thread(target=take_twice, daemon=True)
    thread.start()
    thread.join(30)
    assert not thread.is_alive()
