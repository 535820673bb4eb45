"""Reading a few records of a step gives what reading all of it gives."""

import random

import pytest
import torch
from click.testing import CliRunner

import npu_probe
from npu_probe.cli import main
from npu_probe.storage import excerpt, files
from npu_probe.storage.excerpt import Excerpt
from npu_probe.storage.format import CallLine
from npu_probe.storage.step import next_name, spell_name
from tests.cases.workloads import SLOW, WORKLOADS
from tests.storage.support import write_dump
from tests.storage.test_memory import peak_of


def facts(record):
    values = [
        (value.path, value.content.line, value.content.summary, value.producer, value.unseen_write, value.content.saved)
        for value in (*record.inputs, *record.outputs)
    ]
    return record.name, record.line, record.origin, values


def assert_same_records(path, pattern=None):
    whole, scanned = npu_probe.load(path), npu_probe.load(path)
    for step in whole.steps:
        expected = [facts(each) for each in whole.records(step) if pattern is None or each.matches(pattern)]
        found = Excerpt(scanned.process(0), step, 0, pattern)
        assert (len(found), list(map(facts, found.records()))) == (len(expected), expected)
    assert (scanned.complete, scanned.warnings) == (whole.complete, whole.warnings)


@pytest.mark.filterwarnings("ignore")
@pytest.mark.parametrize("name", [name for name in WORKLOADS if name not in SLOW])
def test_each_record_alone_is_as_in_the_whole_step(name, record, monkeypatch):
    monkeypatch.setattr(excerpt, "_RECORDS_AT_ONCE", 1)
    assert_same_records(record(*WORKLOADS[name](), task="tensor").path)


@pytest.mark.parametrize("pattern", [None, "*backward#1", "Linear", "nothing"])
@pytest.mark.parametrize(
    "damage", [lambda text: text, lambda text: text[:9000], lambda text: text.replace(b"}\n", b"\n", 1)]
)
def test_across_segments_and_damage(tmp_path, monkeypatch, pattern, damage):
    monkeypatch.setattr(files, "SEGMENT_BYTES", 20_000)
    monkeypatch.setattr(files, "_LINES_PER_WRITE", 7)
    segment = write_dump(tmp_path, steps=6) / "rank0/records/00001.jsonl"
    segment.write_bytes(damage(segment.read_bytes()))
    assert_same_records(tmp_path, pattern)


def test_a_given_name_that_ends_like_a_repeat_takes_the_next_free_one():
    rng = random.Random(0)
    for _ in range(200):
        counts, taken = {}, set()
        for stem in rng.choices(["a", "a#1", "a#2", "a#1#1", "a#01", "a#", "#1", ""], k=12):
            free = next(name for name in (stem, *(f"{stem}#{n}" for n in range(1, 20))) if name not in taken)
            assert spell_name(*next_name(CallLine(0, "value", "forward", "", "save", name=stem), counts)) == free
            taken.add(free)


@pytest.mark.slow
def test_show_holds_a_small_part_of_a_long_step(record):
    x = torch.ones(2)
    run = record(None, lambda: [x + 1 for _ in range(20_000)])
    outputs = []
    shown = peak_of(lambda: outputs.append(CliRunner().invoke(main, ["show", str(run.path)]).output))
    assert "20,000 records" in outputs[0] and "19,950 more" in outputs[0]
    assert shown < peak_of(lambda: list(run.records())) / 3
