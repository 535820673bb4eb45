"""The shell hooks and `npu-probe run --atb`, with the real ATB probe library."""

import json
import os
import shutil
import subprocess
import sys

import pytest

from npu_probe.ascend import atb
from npu_probe.errors import ConfigError, ProbeWarning
from tests.support import ROOT, environment
from tests.vendor import msprobe

NAMES = ("LD_PRELOAD", "ATB_OUTPUT_DIR", "ATB_DUMP_CONFIG")
EXAMPLE = ROOT / "configs" / "vendor" / "atb.json"
SHOW = """show() { for name in LD_PRELOAD ATB_OUTPUT_DIR ATB_DUMP_CONFIG; do printenv $name || echo unset; done; }"""
# Calls the preloaded library as ATB does. ATB has empty versions of these functions, which the preloaded ones beat.
INTERFACE = """
#include <string>
#include <vector>
using Text = const std::string &;
namespace atb { struct Probe {
    static bool IsTensorNeedSave(const std::vector<long> &, Text);
    static void UpdateConfig();
    static void SaveTensor(Text, Text, Text, const void *, unsigned long, Text);
}; }
"""
STAND_IN = """
bool atb::Probe::IsTensorNeedSave(const std::vector<long> &, Text) { return false; }
void atb::Probe::UpdateConfig() {}
void atb::Probe::SaveTensor(Text, Text, Text, const void *, unsigned long, Text) {}
"""
PROGRAM = """
int main() {
    atb::Probe::IsTensorNeedSave({0}, "Add");
    atb::Probe::UpdateConfig();
    if (!atb::Probe::IsTensorNeedSave({0}, "Add")) return 7;
    atb::Probe::SaveTensor("2", "2", "8", "12345678", 8, "0_1/0/0_Add/after/outtensor0.bin");
}
"""


@pytest.fixture
def libraries():
    return msprobe() / "msprobe" / "lib"


@pytest.fixture(autouse=True)
def clean(monkeypatch, tmp_path):
    for name in NAMES:
        monkeypatch.delenv(name, raising=False)
    monkeypatch.setenv("ATB_HOME_PATH", "/opt/atb/cxx_abi_1")
    monkeypatch.setenv("TMPDIR", str(tmp_path))
    before = os.umask(0o022)
    yield
    os.umask(before)


@pytest.fixture(scope="module")
def model(tmp_path_factory):
    if not shutil.which("g++"):
        pytest.skip("needs g++")
    folder = tmp_path_factory.mktemp("atb")
    for source, flags in (
        (STAND_IN, ["-shared", "-fPIC", "-o", "libatb.so"]),
        (PROGRAM, ["-L.", "-latb", f"-Wl,-rpath,{folder}", "-o", "model"]),
    ):
        subprocess.run(["g++", "-x", "c++", "-", *flags], input=INTERFACE + source, text=True, cwd=folder, check=True)
    return folder / "model"


def start(folder, *command, **variables):
    (folder / "site").mkdir(exist_ok=True)
    if not (folder / "site" / "msprobe").exists():
        (folder / "site" / "msprobe").symlink_to(msprobe() / "msprobe")
    path = os.pathsep.join(map(str, (ROOT, folder / "site")))
    env = environment(PYTHONPATH=path, NPU_PROBE_PYTHON=sys.executable, HOOKS=ROOT / "hooks", **variables)
    return subprocess.run(list(map(str, command)), cwd=folder, env=env, capture_output=True, text=True, timeout=120)


def shell(folder, script, **variables):
    return start(folder, "bash", "-uc", f"{SHOW}\n{script}", **variables)


def run_command(folder, *arguments, **variables):
    return start(folder, sys.executable, "-m", "npu_probe", "run", *arguments, **variables)


def saved_in(output):
    return (output / "atb_dump_data/data/0_1/0/0_Add/after/outtensor0.bin").read_bytes()


@pytest.mark.parametrize("before", [None, "", " libm.so.6::libc.so.6 "])
def test_unloading_restores_exactly_even_after_two_loads(tmp_path, libraries, before):
    script = """
        show; source "$HOOKS/load_atb_probe.sh"; source "$HOOKS/load_atb_probe.sh" --output=second
        show; source "$HOOKS/unload_atb_probe.sh"; show; compgen -v _npu_probe
    """
    variables = {} if before is None else {"LD_PRELOAD": before, "ATB_OUTPUT_DIR": "it's mine"}
    done = shell(tmp_path, script, ATB_HOME_PATH="/opt/atb/cxx_abi_0/", **variables)
    lines = done.stdout.splitlines()
    assert lines[6:] == lines[:3] == [variables.get(name, "unset") for name in NAMES] and not done.stderr
    preload = str(libraries / "libatb_probe_abi0.so").replace(str(msprobe()), str(tmp_path / "site"))
    preload += ":libm.so.6:libc.so.6" if before else ""
    assert lines[3:6] == [preload, str(tmp_path / "second"), str(tmp_path / "second" / "atb_config.json")]


def test_a_failed_load_changes_nothing_and_running_a_hook_is_refused(tmp_path):
    script = """
        source "$HOOKS/unload_atb_probe.sh"; source "$HOOKS/load_atb_probe.sh"; show
        source "$HOOKS/load_atb_probe.sh" --config missing.json; echo $?
        bash "$HOOKS/load_atb_probe.sh"; echo $?; show
    """
    done = shell(tmp_path, script)
    lines = done.stdout.splitlines()
    assert lines[:3] == lines[5:] and "abi1" in lines[0] and lines[3:5] == ["2", "2"]
    assert all(part in done.stderr for part in ("has not loaded", "missing.json", "Use: source"))


def test_the_hook_makes_the_real_library_dump_despite_spaces(tmp_path, libraries, model):
    (tmp_path / "my libs").symlink_to(libraries)
    (tmp_path / "my atb.json").symlink_to(shutil.copyfile(EXAMPLE, tmp_path / "it's $(this).json"))
    script = """
        source "$HOOKS/load_atb_probe.sh" --output out --config 'my atb.json' --library 'my libs'
        "$MODEL"; echo status $?; source "$HOOKS/unload_atb_probe.sh"; "$MODEL"; echo status $?
    """
    done = shell(tmp_path, script, MODEL=model)
    assert [line for line in done.stdout.splitlines() if line.startswith("status")] == ["status 0", "status 7"]
    assert saved_in(tmp_path / "out").endswith(b"12345678")


@pytest.mark.slow
def test_run_makes_the_real_library_dump_with_the_default_configuration(tmp_path, model):
    os.umask(0o002)  # a file made plainly would be one that the library ignores
    done = run_command(tmp_path, "--atb", "-o", "out", "--", model)
    assert done.returncode == 0 and saved_in(tmp_path / "out").endswith(b"12345678")
    assert "holds an ATB dump already" in run_command(tmp_path, "--atb", "-o", "out", "--", "true").stderr


@pytest.mark.slow
def test_run_also_records_python_only_if_asked(tmp_path):
    assert run_command(tmp_path, "--atb", "-o", "out", "printenv", "NPU_PROBE").stdout == ""
    file = shutil.copyfile(EXAMPLE, tmp_path / "atb.json")
    both = run_command(tmp_path, "--atb-config", file, "--level=L0", "-o", "out", "printenv", "NPU_PROBE", NAMES[2])
    assert both.stdout.splitlines() == ["out/", str(file)]


@pytest.mark.parametrize(
    ("home", "library", "message"),
    [
        ("", "", "ATB_HOME_PATH is not set"),
        ("/opt/atb", "", "does not end in cxx_abi_0"),
        ("/opt/cxx_abi_0", "libatb_probe_abi1.so", "does not fit the ABI"),
        ("/opt/cxx_abi_0", "missing.so", "Cannot read the ATB probe"),
        ("/opt/cxx_abi_0", "../__init__.py", "not a shared library"),
        ("/opt/cxx_abi_0", None, "mindstudio-probe, which is not installed"),
    ],
)
def test_a_library_that_would_not_work_is_refused(tmp_path, monkeypatch, libraries, home, library, message):
    monkeypatch.setenv("ATB_HOME_PATH", home)
    with pytest.raises(ConfigError, match=message):
        atb.variables(tmp_path / "out", None, None if library is None else str(libraries / library))
    assert not (tmp_path / "out").exists()


def test_what_the_library_would_pass_over_is_refused(tmp_path, libraries):
    (tmp_path / "link").symlink_to(tmp_path / "my run")
    for output in ("my run", "link"):
        with pytest.raises(ConfigError, match=r"would write nothing in .*my run"):
            atb.variables(tmp_path / output, None, str(libraries))
    shutil.copyfile(EXAMPLE, tmp_path / "atb_config.json").chmod(0o664)
    with pytest.raises(ConfigError, match="chmod go-w"):
        atb.variables(tmp_path, None, str(libraries))


def test_a_configuration_of_another_user_is_refused(tmp_path, monkeypatch, libraries):
    file = shutil.copyfile(EXAMPLE, tmp_path / "atb_config.json")
    monkeypatch.setattr(atb.os, "getuid", lambda: file.stat().st_uid + 1)
    with pytest.raises(ConfigError, match="another user's"):
        atb.variables(tmp_path, None, str(libraries))


def test_several_ranges_are_taken_and_a_full_disk_is_pointed_out(tmp_path, monkeypatch, libraries):
    (tmp_path / "atb_config.json").write_text('{"dump_enable": true, "exec_range": "0,2,8,9"}')
    usage = shutil.disk_usage(tmp_path)._replace(free=2**30)
    monkeypatch.setattr(shutil, "disk_usage", lambda path: usage)
    with pytest.warns(ProbeWarning, match="under 2 GiB free"):
        atb.variables(tmp_path, None, str(libraries))


def test_another_copy_of_the_probe_is_replaced(tmp_path, monkeypatch, libraries):
    monkeypatch.setenv("LD_PRELOAD", "/vendor/libatb_probe_abi0.so:libm.so.6")
    preload = atb.variables(tmp_path, None, str(libraries))["LD_PRELOAD"]
    assert preload.endswith("/libatb_probe_abi1.so:libm.so.6") and "abi0" not in preload


@pytest.mark.parametrize(
    "settings",
    [
        *[{"task": "stats"}, {"dump_enable": "true"}, {"ids": [0]}, {"filter_level": 3}],
        *({"exec_range": rounds} for rounds in ("0-2", "0,2,5", "0,2,9,5")),
    ],
)
def test_a_bad_value_in_the_configuration_is_refused(tmp_path, libraries, settings):
    (tmp_path / "c.json").write_text(json.dumps(settings))
    with pytest.raises(ConfigError, match=f"ATB option '{next(iter(settings))}'"):
        atb.variables(tmp_path, str(tmp_path / "c.json"), str(libraries))


def test_a_configuration_that_dumps_nothing_is_pointed_out_and_kept(tmp_path, libraries):
    (tmp_path / "atb_config.json").write_text('{"dump_enabled": true}')
    with pytest.warns(ProbeWarning) as caught:
        atb.variables(tmp_path, None, str(libraries))
    assert "Did you mean 'dump_enable'" in str(caught[0].message) and "dumps nothing" in str(caught[1].message)
    assert (tmp_path / "atb_config.json").read_text() == '{"dump_enabled": true}'
