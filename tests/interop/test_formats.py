import os
import pickle
import shutil

import numpy as np
import pytest
import torch

import npu_probe
from tests.interop.writers import FRACTAL_NZ, FRACTAL_Z, NC1HWC0, NCL, ND, write_ge
from tests.support import only, run_script
from tests.vendor import msprobe

KERNEL = "20250101120000/0"
RANK = "worldsize1_global_rank0"


@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16, torch.int64])
@pytest.mark.parametrize(
    ("layout", "shape"),
    [
        *[(ND, (3, 5)), (NCL, (2, 3, 5)), (NC1HWC0, (2, 19, 3, 4)), (FRACTAL_Z, (18, 17, 2, 3))],
        *[(FRACTAL_NZ, (20, 35)), (FRACTAL_NZ, (2, 3, 17, 16))],
    ],
)
def test_a_kernel_dump_comes_back_in_plain_order(tmp_path, dtype, layout, shape):
    given, made = ((torch.randn(shape) * 9).to(dtype) for _ in range(2))
    write_ge(tmp_path / KERNEL, "Add", "scope/add", 1, [given], [made], layout)
    record = only(npu_probe.load(tmp_path))
    assert record.name == "scope/add:Add"
    assert torch.equal(record.inputs[0].tensor(), given) and torch.equal(record.outputs[0].tensor(), made)
    assert record.outputs[0].max == made.max()


def test_a_renamed_ge_file_is_found(tmp_path):
    path = write_ge(tmp_path / KERNEL, "Add", "long", 1, [], [torch.ones(2)])
    (path.parent / "mapping.csv").write_text(f"123,{path.name}\n")
    path.rename(path.with_name("123"))
    assert only(npu_probe.load(tmp_path)).outputs[0].tensor().tolist() == [1, 1]


def test_a_layout_that_is_not_converted_does_not_pass(tmp_path):
    write_ge(tmp_path / KERNEL, "Conv2D", "conv", 1, [], [torch.randn(16, 1, 3, 3)], FRACTAL_Z, groups=16)
    run = npu_probe.load(tmp_path)
    assert npu_probe.compare(run, run).verdict == "inconclusive"
    assert "layout 4" in run.warnings[-1]


def test_no_damage_to_a_ge_header_raises_or_allocates(tmp_path):
    path = write_ge(tmp_path / KERNEL, "Add", "add", 1, [torch.ones(2)], [torch.ones(2, 2)], FRACTAL_NZ)
    whole = path.read_bytes()
    for index in range(8 + whole[0]):
        for byte in (0, 0x7F, 0xFF):
            path.write_bytes(whole[:index] + bytes([byte]) + whole[index + 1 :])
            assert all(value.content.size < 2**20 for value in only(npu_probe.load(tmp_path)).outputs if value.norm)
    write_ge(tmp_path / KERNEL, "Add", "add", 1, [], [torch.ones(2)], dims=(2**30, 2**30))
    for content in (path.read_bytes(), whole[:-1], whole[:20], b"", b"\xff" * 8 + whole[8:]):
        path.write_bytes(content)
        result = npu_probe.compare(tmp_path, tmp_path)
        assert result.verdict == "inconclusive" and path.name in result.gaps[0]


def aclgraph_dump(folder, dtype=torch.float32, fault=None):
    (folder / RANK).mkdir(parents=True)
    torch.manual_seed(0)
    x = torch.randn(16, 32).to(dtype)
    for time, node in enumerate(["arg0_1", *(f"{op}_{n}" for n in range(1, 13) for op in ("mm", "tanh"))]):
        x = x @ (torch.randn(32, 32) / 4).to(dtype) if "mm" in node else x.tanh()
        x = x * 1.01 if node == fault else x
        torch.save(x, folder / RANK / f"{node}_device_0_0.pt")
        os.utime(folder / RANK / f"{node}_device_0_0.pt", (time, time))
    return folder


def test_an_aclgraph_dump_blames_the_first_node_alone(tmp_path):
    good = aclgraph_dump(tmp_path / "good")
    assert npu_probe.compare(aclgraph_dump(tmp_path / "bf16", torch.bfloat16), good).verdict == "rounding"
    for node, cause in (("tanh_10", "scale"), ("arg0_1", "input")):
        result = npu_probe.compare(aclgraph_dump(tmp_path / node, fault=node), good)
        assert [(each.name, each.cause) for each in result.culprits] == [(node, cause)]


def test_memory_that_nothing_wrote_is_no_evidence(tmp_path):
    for name, garbage in (("a", np.float32([1, 2])), ("b", np.float32([3, np.nan]))):
        folder = tmp_path / name / "data_dump/1/gm_2025_dump"  # as torch_npu 2.6 lays it out
        folder.mkdir(parents=True)
        np.save(folder / f"empty-aten.empty.memory_format.OUTPUT.0.{1:020}.npy", garbage)
        np.save(folder / f"fill-aten.fill.Scalar.INPUT.0.{2:020}.npy", garbage)
        np.save(folder / f"fill-aten.fill.Scalar.OUTPUT.0.{2:020}.npy", np.float32([5, 5]))
    assert only(npu_probe.load(tmp_path / "a"), "fill", step=0).module == "graph_1.fill"
    assert npu_probe.compare(tmp_path / "a", tmp_path / "b").verdict == "identical"


class Trap:
    def __init__(self, folder):
        self.folder = folder

    def __reduce__(self):
        return os.mkdir, (str(self.folder / "unpickled"),)


def test_nothing_is_unpickled(tmp_path):
    for kind in ("pt", "npy"):
        (tmp_path / kind / RANK / "graph_1/0").mkdir(parents=True)
    torch.save(Trap(tmp_path), tmp_path / "pt" / RANK / "add_0.pt")
    (tmp_path / "pt" / RANK / "mul_0.pt").write_bytes(pickle.dumps(Trap(tmp_path)))
    for side, array in (("INPUT", np.array(Trap(tmp_path))), ("OUTPUT", np.ones(2))):
        np.save(tmp_path / "npy" / RANK / f"graph_1/0/f-my.f.default.{side}.0.{'1' * 20}.npy", array)
    assert npu_probe.compare(tmp_path / "pt", tmp_path / "pt").verdict == "inconclusive"
    assert only(npu_probe.load(tmp_path / "npy")).arguments == {"args.0": "<object>"}
    assert not (tmp_path / "unpickled").exists()
    with pytest.raises(npu_probe.ProbeError, match="several kinds"):
        npu_probe.load(tmp_path)


def test_mixed_runs_and_missing_ranks_are_noticed(tmp_path):
    for time in ("20250101120000", "20250101130000"):
        write_ge(tmp_path / f"worldsize2_global_rank1/{time}/1/graph_1_0/1/0", "Add", "add", 1, [], [torch.ones(2)])
    with pytest.raises(npu_probe.ProbeError, match="from two runs"):
        npu_probe.load(tmp_path)
    shutil.rmtree(tmp_path / "worldsize2_global_rank1" / time)
    run, one = npu_probe.load(tmp_path), npu_probe.load(tmp_path / "worldsize2_global_rank1")
    assert (run.ranks, run.complete, one.ranks, one.complete) == ([1], False, [1], True)


ATB_SCRIPT = """
import ctypes, json, sys
import numpy as np

library, task = ctypes.CDLL(sys.argv[1]), sys.argv[2]
config = dict(task=task, dump_enable=True, exec_range="all", ids="", op_name="", save_child=True)
config["filter_level"] = int(sys.argv[3])
json.dump(config, open("config.json", "w"))
STRING = "RKNSt7__cxx1112basic_stringIcSt11char_traitsIcESaIcEEE"


class String(ctypes.Structure):
    _fields_ = [("data", ctypes.c_char_p), ("size", ctypes.c_size_t), ("capacity", ctypes.c_size_t * 2)]


def text(value):
    return ctypes.byref(String(value.encode(), len(value)))


ids = (ctypes.c_long * 1)(0)
vector = (ctypes.c_void_p * 3)(*(ctypes.addressof(ids) + offset for offset in (0, 8, 8)))
library[f"_ZN3atb5Probe16IsTensorNeedSaveERKSt6vectorIlSaIlEE{STRING}"](vector, text("Layer"))
library["_ZN3atb5Probe12UpdateConfigEv"]()
nodes = [("Add_0_2", 0, 2), ("Mul_0_10", 2, 1)]  # each with the numbers of its input and its result in the layer
nodes = [dict(opName=name, opType="", param={}, inTensorIds=[a], outTensorIds=[b]) for name, a, b in nodes]
graph = dict(opName="Layer_0", opType="Layer", inTensorNum=1, outTensorNum=1, internalTensorNum=1, nodes=nodes)
library[f"_ZN3atb5Probe20ReportOperationGraphE{STRING}S8_"](text("Layer_0"), text(json.dumps(graph)))
for process, factor in (("0_100", 2), ("0_200", 3)):
    x = np.arange(6, dtype=np.float16).reshape(2, 3)
    y = (x + 1) * factor
    tensors = {"before/intensor0": x, "2_Add/before/intensor0": x, "2_Add/after/outtensor0": x + 1}
    tensors |= {"10_Mul/before/intensor0": x + 1, "10_Mul/after/outtensor0": y, "after/outtensor0": y}
    for name, array in tensors.items():
        data = ctypes.c_void_p(array.ctypes.data), ctypes.c_ulong(array.nbytes)
        path = text(f"{process}/0/0_Layer/{name}.bin")
        library[f"_ZN3atb5Probe10SaveTensorE{STRING}S8_S8_PKvmS8_"](text("2"), text("1"), text("2,3"), *data, path)
    if task != "statistics":
        path = text(f"{process}/0/0_Layer/10_Mul/op_param.json")
        library[f"_ZN3atb5Probe9SaveParamE{STRING}S8_"](text(json.dumps({"muls": {"by": float(factor)}})), path)
"""


def atb_dump(folder, task, filter_level=0):
    library = msprobe() / "msprobe/lib/libatb_probe_abi1.so"
    variables = {"ATB_OUTPUT_DIR": folder, "ATB_DUMP_CONFIG": folder / "config.json"}
    run_script(folder, ATB_SCRIPT, library, task, filter_level, **variables)
    return folder / "atb_dump_data/data/0_100", folder / "atb_dump_data/data/0_200"


def test_files_of_the_real_atb_library_read_back(tmp_path):
    good, bad = atb_dump(tmp_path, "all", filter_level=1)  # the library's default: a tensor is saved once
    assert b"data=0_2_outtensor0.bin" in (good / "0/0_Layer/10_Mul/before/intensor0.bin").read_bytes()
    add, mul, layer = npu_probe.load(good).records()
    assert [(r.name, r.kind) for r in (add, layer)] == [("0_Layer.2_Add", "op"), ("0_Layer", "module")]
    assert torch.equal(layer.outputs[0].tensor(), torch.tensor([[2, 4, 6], [8, 10, 12]], dtype=torch.float16))
    assert (mul.inputs[0].producer, layer.outputs[0].producer, mul.parent) == (add.name, mul.name, layer)
    (culprit,) = npu_probe.compare(bad, good).culprits
    assert (culprit.name, culprit.detail) == ("0_Layer.10_Mul", "Different argument: muls.by 3 against 2.")
    with pytest.raises(npu_probe.ProbeError, match="from two runs"):
        npu_probe.load(tmp_path)

    path = good / "0/0_Layer/after/outtensor0.bin"
    whole = (good / "0/0_Layer/10_Mul/after/outtensor0.bin").read_bytes()
    path.write_bytes(whole.replace(b"dtype=1", b"dtype=36"))
    assert only(npu_probe.load(good), "Layer").outputs[0].dtype == "float8_e4m3fn"
    reference = b"$Version=1.0\nformat=2\ndtype=1\ndims=6\ndata=%s\n$End=1\n"
    path.write_bytes(reference % b"0_10_outtensor0.bin")
    assert only(npu_probe.load(good), "Layer").outputs[0].tensor().tolist() == [2, 4, 6, 8, 10, 12]
    for name in (b"outtensor0.bin", b"../../config.json"):  # the first stands for a kernel's tensor at filter_level 2
        path.write_bytes(reference % name)
        assert "filter_level" in only(npu_probe.load(good), "Layer").outputs[0].reason
        assert npu_probe.compare(good, good).verdict == "inconclusive"
    huge = whole.replace(b"dims=2,3", b"dims=99999,99999").replace(b"0,12", b"0,99999999999")
    for content in (huge, whole[:-1], whole[:30], reference % b"0_outtensor0.bin", None):
        path.unlink() if content is None else path.write_bytes(content)
        result = npu_probe.compare(good, good)
        assert result.verdict == "inconclusive" and "outtensor0.bin" in result.gaps[0]


def test_atb_statistics_are_shown_and_never_pass(tmp_path):
    good, _ = atb_dump(tmp_path, "statistics")
    value = only(npu_probe.load(good), "Mul").outputs[0]
    assert (value.dtype, value.shape, value.min, value.max, value.tensor()) == ("float16", (2, 3), 2, 12, None)
    assert npu_probe.compare(good, good).verdict == "inconclusive"


def test_a_foreign_dump_against_our_own_is_no_pass(tmp_path, record):
    model, x = torch.nn.Tanh(), torch.randn(4, 4)
    ours = record(model, lambda: model(x))
    write_ge(tmp_path / "kernel" / KERNEL, "Tanh", "tanh", 1, [x], [x.tanh()])
    for foreign in (tmp_path / "kernel", aclgraph_dump(tmp_path / "aclgraph")):
        for pair in ((ours, foreign), (foreign, ours)):
            result = npu_probe.compare(*pair)
            assert result.verdict == "inconclusive" and result.gaps and not result.culprits
