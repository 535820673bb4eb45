"""The real torchair and npugraph_ex, configured by us."""

import json
import re
import shutil
import sys
from types import SimpleNamespace

import numpy as np
import pytest
import torch

import npu_probe
from npu_probe import ascend, compat
from npu_probe.ascend import torchair_dump
from npu_probe.attach.compiler_configs import CompilerConfigs
from npu_probe.config import make_config
from npu_probe.errors import ConfigError, DumpError, ProbeError, ProbeWarning
from tests.ascend import placeholder_cann, real_torchair
from tests.support import ROOT, needs_graph_taps, run_script

FUSION_OFF = ROOT / "configs" / "vendor" / "fusion_off.json"
MODEL = """
import json, sys, warnings
import torch
torch.manual_seed(0)
model = torch.nn.Sequential(torch.nn.Linear(4, 3), torch.nn.ReLU())
x = torch.randn(2, 4)
"""
LIBRARY_USER = f"""{MODEL}
import npu_probe
from npu_probe.ascend import set_fx_dump_config, set_ge_dump_config
from tests.ascend import real_torchair

torchair = real_torchair.load()
seen = dict(eager=model(x).tolist())

def run(name, config, probed=False):
    torch._dynamo.reset()
    model.zero_grad()
    inner = torchair.get_npu_backend(compiler_config=config)
    how = dict(backend="npu_probe", options=dict(inner=inner, dump_path=name)) if probed else dict(backend=inner)
    y = torch.compile(model, **how)(x)
    y.sum().backward()
    seen[name] = y.tolist()
    seen[name + " grad"] = model[0].weight.grad.tolist()

own = torchair.CompilerConfig()
own.debug.run_eagerly = True
assert set_ge_dump_config("a b", "output", sys.argv[1], [0, "2-5"], ["Relu", "a/b.c"], own) is own
run("ge", own)
seen["engine"] = own.as_dict()[1]
run("fx", set_fx_dump_config("all"))
run("filtered", set_fx_dump_config("some", ["ReLU", "aten.mm.", "conv"]))
run("probed fx", set_fx_dump_config("under"), probed=True)
run("probed ge", own, probed=True)

with warnings.catch_warnings(record=True) as caught:
    set_fx_dump_config("all", compiler_config=own)
seen["warnings"] = [str(each.message) for each in caught]
try:
    set_ge_dump_config("no", compiler_config=torchair.CompilerConfig)
except npu_probe.ProbeError as error:
    seen["class"] = str(error)
print(json.dumps(seen))
"""


def nodes_in(folder):
    return {path.name.split("-")[0] for path in folder.rglob("*.npy")}


def output_of(folder, node):
    (path,) = folder.rglob(f"{node}-*.OUTPUT.0.*.npy")
    return np.load(path).tolist()


def our_warnings(done):
    return re.findall(r"ProbeWarning: npu_probe: (.*)", done.stderr)


@pytest.fixture(scope="module")
def used(tmp_path_factory):
    folder = tmp_path_factory.mktemp("torchair")
    done = real_torchair.run(folder, LIBRARY_USER, FUSION_OFF)
    return SimpleNamespace(folder=folder, seen=json.loads(done.stdout.splitlines()[-1]), warnings=our_warnings(done))


@pytest.mark.slow
class TestRealBackend:
    def test_fx_dumps_hold_the_values_of_forward_and_backward(self, used):
        dump = used.folder / "all" / "msprobe_fx_dump"
        assert output_of(dump, "relu") == used.seen["fx"] == used.seen["eager"]
        assert {"addmm", "threshold_backward", "mm"} < nodes_in(dump)

    def test_op_list_selects_and_names_what_matched_nothing(self, used):
        assert nodes_in(used.folder / "some") == {"relu", "mm"}
        assert [warning for warning in used.warnings if "op_list" in warning] == [
            "['conv'] in `op_list` matched no node of any FX graph, so nothing was dumped for that."
        ]

    def test_ge_gets_every_option_and_the_graph_text_is_written(self, used):
        dump = used.folder / "a b" / "msprobe_ge_dump"
        expected = {
            "ge.exec.enableDump": "1",
            "ge.exec.dumpPath": str(dump / "worldsize1_global_rank0"),
            "ge.exec.dumpMode": "output",
            "ge.exec.dumpStep": "0|2-5",
            "ge.exec.dumpLayer": "Relu a/b.c",
            "ge.fusionSwitchFile": str(FUSION_OFF),
        }
        assert expected.items() <= used.seen["engine"].items()
        assert any("relu-aten.relu.default.OUTPUT.0" in path.read_text() for path in dump.glob("dynamo_original*.txt"))

    def test_mistakes_are_named(self, used):
        not_empty, both = used.seen["warnings"]
        assert "msprobe_fx_dump is not empty" in not_empty and "makes no GE dump" in both
        assert "not an instance of torchair.CompilerConfig" in used.seen["class"] and not (used.folder / "no").exists()

    @pytest.mark.parametrize("kind", ["fx", "ge"])
    @needs_graph_taps
    def test_as_inner_backend_it_is_recorded_at_the_boundary(self, used, kind):
        name = f"probed {kind}"
        assert (used.seen[name], used.seen[f"{name} grad"]) == (used.seen[kind], used.seen[f"{kind} grad"])
        run = npu_probe.load(used.folder / name)
        assert run.complete and any("boundary only" in warning for warning in run.warnings)
        for phase, key in (("forward", name), ("backward", f"{name} grad")):
            norms = [value.norm for record in run.records() if record.phase == phase for value in record.outputs]
            assert pytest.approx(np.linalg.norm(used.seen[key])) in norms

    def test_our_backend_leaves_the_fx_dump_as_it_is(self, used):
        assert nodes_in(used.folder / "under") == nodes_in(used.folder / "all")


@pytest.fixture(scope="module")
def with_torch_npu(tmp_path_factory):
    if not (shutil.which("gcc") and shutil.which("nm")):
        pytest.skip("needs gcc and nm")
    return placeholder_cann.build(tmp_path_factory.mktemp("cann"))


def section_file(folder, **section):
    (folder / "probe.json").write_text(json.dumps({"dump_path": "out", "torchair": section}))
    return "probe.json"


@pytest.mark.slow
def test_the_section_reaches_an_unedited_torchair_script(tmp_path, with_torch_npu):
    script = f"""{MODEL}
from tests.ascend.real_torchair import stand_in_for_native
stand_in_for_native()
assert "torchair.configs" not in sys.modules
import torch_npu, torchair
from torch_npu.dynamo.torchair.configs.compiler_config import CompilerConfig
assert CompilerConfig().debug.data_dump.type.value == "npy"
print(torch.compile(model, backend=torchair.get_npu_backend())(x).tolist())
"""
    done = run_script(tmp_path, script, NPU_PROBE=section_file(tmp_path, dump="fx", op_list="relu"), **with_torch_npu)
    dump = tmp_path / "out" / "msprobe_fx_dump"
    assert nodes_in(dump) == {"relu"} and output_of(dump, "relu") == json.loads(done.stdout.splitlines()[-1])
    assert not [warning for warning in our_warnings(done) if "torchair" in warning or "not empty" in warning]
    assert npu_probe.load(tmp_path / "out").complete


@pytest.mark.slow
def test_npugraph_ex_dumps_through_the_section_and_through_options(tmp_path, with_torch_npu):
    script = f"""{MODEL}
import types, torch_npu
from npu_probe.ascend import npugraph_ex_dump_options
torch.npu.current_stream = lambda *device: types.SimpleNamespace(stream_id=0)
with torch.no_grad():
    print(torch.compile(model, backend="npugraph_ex")(x).tolist())
    torch._dynamo.reset()
    options = npugraph_ex_dump_options("own", "fx", options=dict(clone_input=False))
    assert options["clone_input"] is False
    torch.compile(model, backend="npugraph_ex", options=options)(x)
"""
    file = section_file(tmp_path, dump="aclgraph", stage="original")
    expected = json.loads(run_script(tmp_path, script, NPU_PROBE=file, **with_torch_npu).stdout.splitlines()[-1])
    (saved,) = (tmp_path / "out" / "aclgraph_dump").rglob("relu*.pt")
    assert torch.load(saved, weights_only=True).tolist() == expected
    assert output_of(tmp_path / "own" / "msprobe_fx_dump", "relu") == expected


@pytest.mark.slow
def test_a_broken_torch_npu_and_a_section_that_dumped_nothing_say_so(tmp_path):
    script = """
        import sys, npu_probe.ascend, torch
        sys.path.append(sys.argv[1])
        try:
            npu_probe.ascend.set_fx_dump_config("fx")
        except npu_probe.ProbeError as error:
            print(error)
    """
    done = run_script(tmp_path, script, real_torchair.wheel(), NPU_PROBE=section_file(tmp_path, dump="ge"))
    assert re.search(r"needs torchair, but torch_npu fails to load .*\.so.*CANN", done.stdout, re.DOTALL)
    assert any("Nothing was dumped" in warning for warning in our_warnings(done))


@pytest.mark.parametrize("name", ["set_ge_dump_config", "set_fx_dump_config", "npugraph_ex_dump_options"])
def test_without_torch_npu_nothing_is_created(tmp_path, name):
    with pytest.raises(ProbeError, match="torch_npu, which contains it, is not installed"):
        getattr(ascend, name)(tmp_path)
    assert not any(tmp_path.iterdir())


def test_compat_offers_the_same_functions():
    assert compat.set_ge_dump_config is ascend.set_ge_dump_config
    assert compat.set_fx_dump_config is ascend.set_fx_dump_config


@pytest.mark.parametrize(
    ("function", "arguments", "message"),
    [
        ("set_ge_dump_config", {"dump_mode": "outputs"}, "Did you mean 'output'"),
        ("set_ge_dump_config", {"dump_token": ["5-2"]}, "rising ranges"),
        ("set_ge_dump_config", {"dump_token": "1" * 60 + "x"}, "'dump_token'"),  # torchair's check would never end
        ("set_ge_dump_config", {"dump_token": [True]}, "'dump_token'"),
        ("set_ge_dump_config", {"dump_layer": ["Add*"]}, "whole names"),
        ("set_ge_dump_config", {"dump_layer": ["two words"]}, "whole names"),
        ("set_ge_dump_config", {"fusion_switch_file": "missing.json"}, "file that exists"),
        ("set_ge_dump_config", {"compiler_config": {}}, "builtins.dict"),
        ("set_fx_dump_config", {"op_list": [""]}, "parts of names"),
        ("set_fx_dump_config", {"op_list": ["mm*"]}, "no wildcards"),
        ("set_fx_dump_config", {"dump_path": 3}, "path of a folder"),
        ("npugraph_ex_dump_options", {"dump": "ge"}, "no GE graph"),
        ("npugraph_ex_dump_options", {"dump": "fx", "stage": "original"}, "only with dump 'aclgraph'"),
        ("npugraph_ex_dump_options", {"options": {"force_eager": True}}, "writes the FX dump instead"),
        ("npugraph_ex_dump_options", {"options": {"super_kernel_optimize": True}}, "dumps nothing"),
        ("npugraph_ex_dump_options", {"options": ["force_eager"]}, "is a list"),
    ],
)
def test_values_are_checked_before_the_vendor_is_needed(function, arguments, message):
    with pytest.raises(ConfigError, match=message):
        getattr(ascend, function)(**arguments)


@pytest.mark.parametrize(
    ("section", "message"),
    [
        ({"dump": "ge", "dump_tokens": 1}, "section `torchair`. Did you mean 'dump_token'"),
        ({"dump_mode": "all"}, "'dump' is missing"),
        ({"dump": "ge", "op_list": "mm"}, "only with dump 'fx'"),
        (True, "Valid: ge, fx, aclgraph"),
    ],
)
def test_a_bad_section_fails_when_it_is_read(tmp_path, section, message):
    (tmp_path / "c.json").write_text(json.dumps({"dump_path": "out", "torchair": section}))
    with pytest.raises(ConfigError, match=rf"c\.json.*{message}"):
        make_config(tmp_path / "c.json", {})


@pytest.mark.parametrize(
    "section", ["fx", {"dump": "ge", "dump_token": "0|2-3", "dump_layer": "a b", "fusion_switch_file": FUSION_OFF}]
)
def test_the_section_survives_the_way_to_a_child_process(section):
    config = make_config(None, {"dump_path": "out", "torchair": section})
    assert config.torchair and make_config(None, json.loads(json.dumps(config.as_json()))) == config


def test_a_release_that_lacks_a_field_is_left_untouched(tmp_path):
    old = SimpleNamespace(debug=SimpleNamespace(data_dump=SimpleNamespace(type=None)), dump_config=None)
    with pytest.raises(ProbeError, match=r"no debug\.data_dump\.path.*newer torch_npu"):
        ascend.set_fx_dump_config(tmp_path, compiler_config=old)
    assert old.debug.data_dump.type is None


def test_the_section_skips_other_ranks_and_never_raises(tmp_path, monkeypatch):
    class Flat:
        dump_tensor_data = data_dump_stage = data_dump_dir = None

    monkeypatch.setitem(sys.modules, "flat", SimpleNamespace(CompilerConfig=Flat))
    config = make_config(None, {"dump_path": tmp_path / "out", "ranks": 1, "torchair": "aclgraph"})
    CompilerConfigs(config, config.torchair).patch("flat")
    monkeypatch.setenv("RANK", "0")
    assert Flat().dump_tensor_data is None
    monkeypatch.setenv("RANK", "1")
    (tmp_path / "out").touch()
    with pytest.warns(ProbeWarning, match="not applied.*Cannot use the folder"):
        assert Flat().dump_tensor_data is None
    (tmp_path / "out").unlink()
    assert Flat().dump_tensor_data is True


def test_only_files_that_would_mix_cause_a_warning(tmp_path, monkeypatch, recwarn):
    monkeypatch.setenv("RANK", "1")
    (tmp_path / "worldsize2_global_rank0").mkdir()
    torchair_dump.prepare_folder(tmp_path)
    assert not recwarn
    (tmp_path / "graph_rank_1_pid_7.txt").touch()
    with pytest.warns(ProbeWarning, match="not empty"):
        torchair_dump.prepare_folder(tmp_path)
    with pytest.raises(DumpError, match="Cannot use the folder"):
        torchair_dump.prepare_folder(tmp_path / "graph_rank_1_pid_7.txt" / "below")


def test_the_fusion_file_turns_both_kinds_off():
    assert json.loads(FUSION_OFF.read_text()) == {"Switch": {"GraphFusion": {"ALL": "off"}, "UBFusion": {"ALL": "off"}}}
