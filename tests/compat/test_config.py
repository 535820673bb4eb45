import json

import pytest
import torch
from torch import nn

from npu_probe import ProbeError, ProbeWarning
from npu_probe.config import make_config


@pytest.fixture
def read(tmp_path):
    def read(options=None, **settings):
        path = tmp_path / "config.json"
        path.write_text(json.dumps({"dump_path": "out", "rank": [], **settings}))
        return make_config(path, options or {})

    return read


@pytest.mark.filterwarnings("error")
def test_usual_file_is_read_without_a_word(read):
    idle = {"scope": [], "list": [], "data_mode": ["all"], "summary_mode": "md5"}
    config = read(step=[0, "4-6"], extra_info=True, async_dump=False, statistics=idle, acc_check={"white_list": []})
    assert (config.level, config.task, str(config.steps), str(config.ranks)) == ("L1", "statistics", "0,4-6", "all")


def test_section_of_the_chosen_task_counts(read):
    sections = {"statistics": {"tensor_list": ["relu"]}, "tensor": {"data_mode": ["backward"]}}
    assert (read(**sections).tensors, read(**sections).phases[0]) == (("*relu*",), "forward")
    assert read({"task": "tensor"}, **sections).phases == ("backward",)


@pytest.mark.parametrize(
    ("name", "pattern"),
    [
        ("Module.layers.0.fc.Linear.forward.0", "layers.0.fc"),
        ("Module.layers.0.Block.backward.12", "layers.0"),
        ("Module.layers.1", "layers.1*"),
        ("Tensor.__add__.10.forward", "*.add*"),
        ("self_attn", "*self_attn*"),
        ("Linear", "*Linear*"),
    ],
)
def test_names_become_patterns(name, pattern, read):
    assert read(statistics={"list": [name]}).include == (pattern,)


@pytest.mark.parametrize("section", [{"scope": ["a", "b"]}, {"slice": [{"dim": 0}]}, {"data_mode": ["output"]}])
def test_key_that_records_more_is_named_in_a_warning(section, read):
    with pytest.warns(ProbeWarning, match=next(iter(section))):
        read(statistics=section)


@pytest.mark.parametrize(
    ("settings", "named"),
    [
        ({"load": {"modules": ["x"]}}, "'load'"),
        ({"task": "nan_check"}, "on_nonfinite"),
        ({"statistics": {"lsit": []}}, "'lsit'"),
        ({"statistics": {"list": "relu"}}, "list of strings"),
        ({"levle": "L0"}, "Did you mean 'level'"),
        ({"ranks": [1]}, "Keep one"),
    ],
)
def test_key_that_cannot_work_is_named_in_an_error(settings, named, read):
    with pytest.raises(ProbeError, match=named):
        read(**settings)


@pytest.mark.parametrize(
    ("name", "layer", "operator"),
    [
        ("Functional.linear.0.forward", nn.Linear(4, 4), "aten.addmm.default"),
        ("Functional.conv1d", nn.Conv1d(2, 2, 1), "aten.convolution.default"),
        ("Functional.softmax", nn.Softmax(-1), "aten._softmax.default"),
        ("Functional.layer_norm", nn.LayerNorm(4), "aten.native_layer_norm.default"),
    ],
)
def test_a_function_selects_the_operator_that_it_runs(name, layer, operator, read, record):
    include = read(statistics={"list": [name]}).include
    dump = record(layer, lambda: layer(torch.ones(2, 4)), include=include)
    assert [each.op for each in dump.records()] == [operator]
