"""A folder holds one run, and nothing is replaced unasked."""

import errno
import shutil
import subprocess
import sys
import tempfile

import pytest
import torch

import npu_probe
from npu_probe.errors import DumpError
from npu_probe.storage.folder import claim_folder, read_header
from npu_probe.storage.format import FORMAT_NAME, Header
from tests.storage.support import write_dump
from tests.support import environment


def claim(dump, run_id, rank, world_size=2, overwrite=False, job_id="", attempt=0, launch_id="", **config):
    """As a process that has ended since."""
    header = Header(FORMAT_NAME, 1, 1, run_id, rank, world_size, config)
    header.job_id, header.attempt, header.launch_id = job_id, attempt, launch_id
    folder, lock = claim_folder(dump, header, overwrite)
    lock.release()
    return folder


def test_a_second_capture_is_refused_and_the_first_is_kept(tmp_path):
    write_dump(tmp_path, steps=3)
    with pytest.raises(DumpError, match="overwrite=True"):
        write_dump(tmp_path)
    run = npu_probe.load(tmp_path)
    assert run.complete and run.steps == [0, 1, 2]


def test_overwrite_replaces_the_dump_and_nothing_else(tmp_path):
    write_dump(tmp_path, steps=3, task="tensor")
    (tmp_path / "rank0" / "mine.txt").write_text("keep")
    run = npu_probe.load(write_dump(tmp_path, steps=1, overwrite=True))
    assert run.complete and run.steps == [0]
    assert {path.name for path in (tmp_path / "rank0").iterdir()} == {"run.json", "index.jsonl", "records", "mine.txt"}


def test_overwrite_needs_no_room_beside_the_old_dump(tmp_path, monkeypatch):
    def refuse(**_):
        raise OSError(errno.ENOSPC, "No space left on device")

    write_dump(tmp_path, steps=3)
    monkeypatch.setattr(tempfile, "mkdtemp", refuse)
    assert npu_probe.load(write_dump(tmp_path, steps=1, overwrite=True)).steps == [0]


@pytest.mark.parametrize("name", ["weights.bin", "run.json"])
def test_overwrite_spares_what_is_not_a_dump(tmp_path, name):
    (tmp_path / "rank0").mkdir()
    (tmp_path / "rank0" / name).write_text("{}")
    with pytest.raises(DumpError, match=r"not a dump|not written by npu_probe"):
        write_dump(tmp_path, overwrite=True)
    assert (tmp_path / "rank0" / name).read_text() == "{}"


def test_a_file_in_place_of_the_folder_is_refused(tmp_path):
    (tmp_path / "file").touch()
    with pytest.raises(DumpError, match="Choose another dump_path"):
        write_dump(tmp_path / "file")


def test_a_rank_of_another_run_is_refused_at_the_start(tmp_path):
    claim(tmp_path, "old", rank=1)
    with pytest.raises(DumpError, match="rank1 already holds a dump"):
        claim(tmp_path, "new", rank=0)
    assert claim(tmp_path, "old", rank=0).name == "rank0"


def test_ranks_left_by_a_larger_run_are_announced_and_never_mixed_in(tmp_path):
    for rank in (0, 1):
        claim(tmp_path, "old", rank)
    with pytest.warns(npu_probe.ProbeWarning, match="rank1 of a larger run"):
        write_dump(tmp_path, overwrite=True)
    with pytest.raises(DumpError, match="not from the same run"):
        npu_probe.load(tmp_path)
    assert npu_probe.load(tmp_path / "rank0").complete


def test_a_copied_rank_is_refused(tmp_path):
    shutil.copytree(write_dump(tmp_path) / "rank0", tmp_path / "rank1")
    with pytest.raises(DumpError, match="rank1 is not from the same run"):
        npu_probe.load(tmp_path)


def test_an_absent_rank_is_named_unless_it_was_not_wanted(tmp_path):
    claim(tmp_path, "run", rank=0, world_size=4, ranks="0,2")
    assert "no folder for ranks [2]" in npu_probe.load(tmp_path).warnings[-1]


def test_processes_without_a_rank_get_folders_of_their_own(tmp_path):
    assert [claim(tmp_path, "old", None).name for _ in range(2)] == ["proc0", "proc1"]
    with pytest.raises(DumpError, match="already holds a dump"):
        claim(tmp_path, "new", None)
    folders = [claim(tmp_path, "new", None, overwrite=True) for _ in range(2)]
    assert [(each.name, read_header(each).run_id) for each in folders] == [("proc0", "new"), ("proc1", "new")]
    assert npu_probe.load(tmp_path).ranks == [0, 1]


def test_two_launches_with_one_run_id_are_told_apart(tmp_path):
    for rank in (0, 1):
        claim(tmp_path, "same port", rank, launch_id="first")
    claim(tmp_path, "same port", None)  # a child of a rank, which has no store
    assert npu_probe.load(tmp_path).ranks == [0, 1, 2]
    claim(tmp_path, "same port", 0, overwrite=True, launch_id="second")
    with pytest.raises(DumpError, match="not from the same run"):
        npu_probe.load(tmp_path)


HOLD = """
import pathlib, sys
from npu_probe.storage.folder import claim_folder
from npu_probe.storage.format import Header
claim_folder(pathlib.Path(sys.argv[1]), Header("npu_probe", 1, 1, "live", 0, 2), False)
print(flush=True)
sys.stdin.read()
"""


def test_a_folder_that_a_live_process_writes_to_is_never_replaced(tmp_path):
    pipes = {"stdin": subprocess.PIPE, "stdout": subprocess.PIPE}
    with subprocess.Popen([sys.executable, "-c", HOLD, tmp_path], env=environment(), **pipes) as process:
        process.stdout.readline()
        for run_id, rank in (("live", 0), ("other", 1)):
            with pytest.raises(DumpError, match="still writes to"):
                claim(tmp_path, run_id, rank, overwrite=True)
        assert claim(tmp_path, "live", 1).name == "rank1"
        process.kill()
    assert read_header(claim(tmp_path, "other", 0, overwrite=True)).run_id == "other"


def test_nor_one_that_this_process_writes_to(tmp_path):
    model = torch.nn.Linear(2, 2)
    optimizer = torch.optim.SGD(model.parameters(), 0.1)
    with npu_probe.monitor(model, optimizer, tmp_path):
        with pytest.raises(DumpError, match="still writes to"):
            npu_probe.capture(model, tmp_path, overwrite=True)
        optimizer.step()


def test_a_run_whose_folder_was_removed_says_so_and_spares_its_successor(tmp_path):
    with pytest.warns(npu_probe.ProbeWarning, match="the folder was removed"), npu_probe.capture(tmp_path):
        shutil.rmtree(tmp_path / "rank0")
        (claim(tmp_path, "next", 0) / "records").mkdir()
        torch.ones(2).sin()
    assert {path.name for path in (tmp_path / "rank0").rglob("*")} == {"run.json", "records"}


@pytest.mark.parametrize("overwrite", [False, True])
def test_a_restart_keeps_each_attempt(tmp_path, overwrite):
    for attempt, ranks in enumerate([(0, 1, None), (1,), (), (1, 0)]):
        for rank in ranks:
            claim(tmp_path, f"run{attempt}", rank, overwrite=overwrite, job_id="job", attempt=attempt)
    assert sorted(path.name for path in tmp_path.iterdir()) == ["attempt0", "attempt1", "rank0", "rank1"]
    assert npu_probe.load(tmp_path).header().run_id == "run3"
    for attempt, ranks in {0: [0, 1, 2], 1: [1], 3: [0, 1]}.items():
        for run in (npu_probe.load(tmp_path, attempt), npu_probe.load(tmp_path / f"attempt{attempt}")):
            assert (run.header().attempt, run.ranks) == (attempt, ranks)
    with pytest.raises(DumpError, match=r"no attempt 2. Choose one of \[0, 1, 3\]"):
        npu_probe.load(tmp_path / "attempt2")


def test_the_dump_of_another_job_is_no_earlier_attempt(tmp_path):
    for attempt in (0, 1):
        claim(tmp_path, f"old{attempt}", 0, job_id="old", attempt=attempt)
    with pytest.raises(DumpError, match="already holds a dump"):
        claim(tmp_path, "new", 0, job_id="new", attempt=2)
    claim(tmp_path, "new", 0, overwrite=True, job_id="new")
    assert [path.name for path in tmp_path.iterdir()] == ["rank0"]
