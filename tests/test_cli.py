import json
import shutil
import subprocess
import sys

import pytest
from click.testing import CliRunner

from npu_probe.analysis import comparison
from npu_probe.cli import main
from tests.storage.support import cut, edit_header, small_model, write_dump
from tests.support import environment, run_script


def invoke(*arguments):
    return CliRunner().invoke(main, list(map(str, arguments)), catch_exceptions=False)


def in_process_of_its_own(*arguments, **variables):
    command = [sys.executable, "-m", "npu_probe", *map(str, arguments)]
    return subprocess.run(command, env=environment(**variables), capture_output=True, text=True, timeout=120)


@pytest.fixture(scope="module")
def dumps(tmp_path_factory):
    folder = tmp_path_factory.mktemp("运行 记录")
    wrong = small_model()
    wrong[1].eps = 5.0
    write_dump(folder / "reference")
    write_dump(folder / "same")
    write_dump(folder / "wrong", model=wrong)
    write_dump(folder / "structure", task="structure")
    return folder


@pytest.mark.parametrize(
    ("target", "verdict", "code"),
    [("same", "identical", 0), ("wrong", "diverged", 1), ("structure", "inconclusive", 2)],
)
def test_compare_gives_its_verdict_as_text_json_and_exit_code(dumps, target, verdict, code):
    text = invoke("compare", dumps / target, dumps / "reference")
    assert text.exit_code == code and verdict in text.output.splitlines()[0].lower()
    as_json = invoke("compare", "--json", dumps / target, dumps / "reference")
    result = json.loads(as_json.output, parse_constant=pytest.fail)
    assert (as_json.exit_code, result["verdict"], bool(result["culprits"])) == (code, verdict, code == 1)


def test_a_culprit_in_json_has_every_field(dumps):
    culprit = json.loads(invoke("compare", "--json", dumps / "wrong", dumps / "reference").output)["culprits"][0]
    fields = {"name", "module", "op", "phase", "step", "rank", "source", "error", "input_error", "cause", "detail"}
    assert culprit["module"] == "1" and fields <= culprit.keys()


BAD_DUMPS = {
    "does not exist": shutil.rmtree,
    "is a file": lambda dump: (shutil.rmtree(dump), dump.touch()),
    "is not an npu_probe dump": lambda dump: (dump / "rank0").rename(dump / "step0"),
    "Cannot read": lambda dump: (dump / "rank0/run.json").unlink(),
    "is damaged": lambda dump: cut(dump / "rank0/run.json"),
    "damaged or not ours": lambda dump: (dump / "rank0/run.json").write_bytes(b"\x80\x04\x95 a pickle"),
    "not written by npu_probe": lambda dump: (dump / "rank0/run.json").write_text('{"task": "statistics"}'),
    "Upgrade npu_probe": lambda dump: edit_header(dump, version=2, rank="a type of the future"),
    "damaged `ranks`": lambda dump: edit_header(dump, config={"ranks": "some"}),
}


@pytest.mark.parametrize("message", BAD_DUMPS)
def test_a_bad_dump_gives_one_message(dumps, tmp_path, message):
    bad, good = shutil.copytree(dumps / "same", tmp_path / "bad"), dumps / "same"
    BAD_DUMPS[message](bad)
    for arguments in (("show", bad), ("compare", bad, good), ("compare", "--json", good, bad)):
        result = invoke(*arguments)
        (line,) = result.output.splitlines()
        assert result.exit_code == 2 and message in line and str(bad) in line


def test_a_truncated_dump_never_passes(dumps, tmp_path):
    bad = shutil.copytree(dumps / "same", tmp_path / "bad")
    cut(bad / "rank0/records/00000.jsonl", 0.3)
    result = invoke("compare", bad, dumps / "reference")
    assert result.exit_code == 2 and result.output.count("00000.jsonl is truncated") == 1
    assert "INCOMPLETE" in invoke("show", bad).output


def test_a_misspelt_flag_gets_a_suggestion(dumps):
    result = invoke("compare", "--jsno", dumps / "same", dumps / "same")
    assert result.exit_code == 2 and "--json" in result.output


@pytest.mark.parametrize(("error", "code"), [(KeyError("oops"), 2), (KeyboardInterrupt(), 130)])
def test_a_crash_or_an_interrupt_is_not_a_finding(monkeypatch, error, code):
    def fail(*_, **__):
        raise error

    monkeypatch.setattr(comparison, "compare", fail)
    assert invoke("compare", "a", "b").exit_code == code


def test_show_filters_and_limits(dumps):
    output = invoke("show", dumps / "same", "--step", 1, "--match", "LayerNorm", "--details").output
    assert "Step 1, rank 0: 2 records" in output and "eps=1e-05" in output
    assert "more. Narrow them" in invoke("show", dumps / "same", "--limit", 1).output


@pytest.mark.parametrize("what", ["step", "rank"])
def test_show_refuses_what_the_dump_lacks(dumps, what):
    result = invoke("show", dumps / "same", f"--{what}", 9)
    assert result.exit_code == 2 and f"has no {what} 9" in result.output


def test_errors_go_to_standard_error_on_any_terminal(dumps):
    done = in_process_of_its_own("compare", "--json", dumps / "absent", dumps / "same", PYTHONIOENCODING="latin-1")
    assert (done.returncode, done.stdout, done.stderr.count("\n")) == (2, "", 1)


def test_compare_does_not_import_torch(dumps):
    done = in_process_of_its_own("compare", dumps / "wrong", dumps / "reference", PYTHONPROFILEIMPORTTIME=1)
    imported = {line.rpartition("|")[2].strip() for line in done.stderr.splitlines()}
    assert done.returncode == 1 and "msgspec" in imported and "torch" not in imported


@pytest.mark.parametrize("command", ["replay", "demo"])
def test_a_command_that_needs_torch_says_so(command, tmp_path):
    source = """
        import sys
        sys.modules["torch"] = None
        from npu_probe.cli import main
        main()
    """
    done = run_script(tmp_path, source, command, *[write_dump(tmp_path / "dump")] * (command == "replay"), check=False)
    assert done.returncode == 2 and f"`{command}` needs PyTorch" in done.stderr
