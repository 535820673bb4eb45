"""A folder holds one run, and nothing is replaced unasked."""

import errno
import shutil
import tempfile

import pytest

import npu_probe
from npu_probe.errors import DumpError
from npu_probe.storage.folder import claim_folder, read_header
from npu_probe.storage.format import FORMAT_NAME, Header
from tests.storage.support import write_dump


def claim(dump, run_id, rank, world_size=2, overwrite=False, **config):
    return claim_folder(dump, Header(FORMAT_NAME, 1, 1, run_id, rank, world_size, config), overwrite)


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
