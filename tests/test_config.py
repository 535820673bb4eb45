import dataclasses
import itertools
import json

import pytest

import npu_probe
from npu_probe.config import Config, make_config
from npu_probe.errors import ConfigError
from tests.storage.support import write_dump
from tests.support import ROOT

TEXTS = {
    "json": '{\n"level": "l0",\n"steps": "0-3",\n"dump_path": "运行 1"\n}\n',
    "toml": 'level = "l0"\nsteps = "0-3"\ndump_path = "运行 1"\n',
    "yaml": "level: l0\nsteps: 0-3\ndump_path: 运行 1\n",
}


def configured(**options):
    return make_config(None, {"dump_path": "runs", **options})


def from_file(folder, name, text, **options):
    (folder / name).write_bytes(text if isinstance(text, bytes) else text.encode())
    return make_config(folder / name, options, {"dump_path": "runs"})


@pytest.mark.parametrize("suffix", TEXTS)
@pytest.mark.parametrize(("encoding", "newline"), [("utf-8", "\n"), ("utf-8-sig", "\r\n"), ("utf-16", "\r\n")])
def test_files_as_editors_save_them(tmp_path, suffix, encoding, newline):
    config = from_file(tmp_path, f"c.{suffix}", TEXTS[suffix].replace("\n", newline).encode(encoding))
    assert (config.level, str(config.steps), config.dump_path.name) == ("L0", "0-3", "运行 1")


def test_arguments_beat_the_file_and_none_is_not_an_argument(tmp_path):
    config = from_file(tmp_path, "c.yaml", TEXTS["yaml"], level="L1", steps=None)
    assert (config.level, str(config.steps)) == ("L1", "0-3")


def test_yaml_scalars_mean_what_was_typed(tmp_path):
    text = "include: [0, 1.10]\nsteps: 010\noverwrite: yes\nmax_bytes: 1_000\nranks:\ndump_path: 2025-01-01"
    config = from_file(tmp_path, "c.yml", text)
    assert (config.include, str(config.steps), str(config.ranks)) == (("0", "1.10"), "10", "all")
    assert (config.overwrite, config.max_bytes, config.dump_path.name) == (True, 1000, "2025-01-01")


@pytest.mark.parametrize(
    ("given", "meant"),
    [
        (3, "3"),
        ([0, "4-6"], "0,4-6"),
        ("0, 4 - 6", "0,4-6"),
        (range(2, 5), "2-4"),
        ("All", "all"),
        ("1\N{FULLWIDTH COMMA}2", "1,2"),
    ],
)
def test_spellings_of_steps(given, meant):
    assert str(configured(steps=given).steps) == meant


@pytest.mark.parametrize(("given", "meant"), [(5, 5), (1e9, 10**9), ("1.5 GB", 1_500_000_000), ("2MiB", 2**21)])
def test_spellings_of_sizes(given, meant):
    assert configured(max_bytes=given).max_bytes == meant


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"levle": "L0"}, "Unknown option 'levle'. Did you mean 'level'"),
        ({"task": "tensors"}, "Did you mean 'tensor'"),
        ({"phases": ["backwards"]}, "Did you mean 'backward'"),
        ({"steps": "3-1"}, "'steps' cannot be '3-1'"),
        ({"steps": [-1]}, "from 0 up"),
        ({"ranks": True}, "'ranks' cannot be True"),
        ({"token_range": 3}, "first and the last"),
        ({"max_bytes": 0}, "positive number"),
        ({"include": [1]}, "in quotes"),
        ({"overwrite": "maybe"}, "true or false"),
        ({"dump_path": None}, "No folder to write to"),
        ({"task": "structure", "tensors": "*"}, "reads no data"),
        ({"config": {"level": "L0"}}, "path of a file"),
        ({"config": "absent.toml"}, "Cannot read absent.toml"),
    ],
)
def test_a_bad_option_fails_before_anything_is_written(tmp_path, options, message):
    with pytest.raises(ConfigError, match=message):
        npu_probe.capture(**{"dump_path": tmp_path / "dump", **options})
    assert not (tmp_path / "dump").exists()


@pytest.mark.parametrize(
    ("name", "text", "message"),
    [
        ("c.ini", "", "must end in"),
        ("c.json", '{"level": "L0",', "line 1"),
        ("c.json", '{"level": "L0", "level": "L1"}', "given twice"),
        ("c.json", "[1]", "holds a list"),
        ("c.json", r'{"dump_path": "runs\new"}', "forward slashes"),
        ("c.toml", 'tsak = "tensor"', "Did you mean 'task'"),
        ("c.toml", "level = L0", "line 1"),
        ("c.yaml", "level: L0\nlevel: L1", "given twice"),
        ("c.yaml", "level: L0\ninclude: *.mlp", "line 2.*in quotes"),
        ("c.yaml", "steps: 1:30", "cannot be '1:30'"),
        ("c.toml", 'level =\N{NO-BREAK SPACE}"L0"', "no-break spaces"),
        ("c.yaml", "[a]: 1", "unhashable key"),
        ("c.yaml", "dump_path: 运行".encode("gbk"), "Save it as UTF-8"),
    ],
)
def test_a_bad_file_is_named_with_its_fault(tmp_path, name, text, message):
    with pytest.raises(ConfigError, match=message) as caught:
        from_file(tmp_path, name, text)
    assert name in str(caught.value) and "\n" not in str(caught.value)


@pytest.mark.filterwarnings("ignore:.*matched nothing")
@pytest.mark.parametrize("path", sorted((ROOT / "configs").glob("*.*")), ids=lambda path: path.name)
def test_ready_configurations_record_and_survive_the_header(tmp_path, path):
    run = npu_probe.load(write_dump(tmp_path, config=path))
    assert run.complete and list(run.records())
    assert make_config(None, json.loads(json.dumps(run.header().config))) == make_config(path, {"dump_path": tmp_path})


def test_every_option_is_documented():
    page = (ROOT / "docs/reference/recording.md").read_text(encoding="utf-8")
    assert [field.name for field in dataclasses.fields(Config) if f"| `{field.name}` |" not in page] == []


@pytest.mark.parametrize("steps", [range(5, 10**12, 100), "5-999999999905:100", [range(10**12 - 95, 0, -100)]])
def test_steps_may_have_a_stride(steps):
    config = make_config(None, {"dump_path": "x", "steps": steps})
    assert str(config.steps) == "5-999999999905:100"
    assert [number in config.steps for number in (0, 5, 6, 10**9 + 5, 10**12 + 5)] == [False, True, False, True, False]
    assert config.steps.below(300) == [5, 105, 205]
    assert make_config(None, config.as_json()) == config


def test_a_short_stride_is_spelt_out():
    assert str(make_config(None, {"dump_path": "x", "ranks": "1,0-17:8"}).ranks) == "1,0,8,16"


@pytest.mark.parametrize(
    "options",
    [
        {"steps": "0-9:0"},
        {"steps": range(-4, 4, 2)},
        {"steps": itertools.count()},
        {"include": range(10**12)},
        {"max_bytes": "9" * 400},
        {"max_bytes": 10**5000},
        {"torchair": {"dump": "ge", "dump_token": "0-99999:2"}},
    ],
    ids=lambda options: next(iter(options)),
)
def test_a_huge_option_is_refused_in_few_words(options):
    with pytest.raises(ConfigError) as caught:
        make_config(None, {"dump_path": "x", **options})
    assert len(str(caught.value)) < 600


def doubling(first, next_line):
    return first + "".join(next_line.format(n, n - 1) for n in range(1, 26))


HUGE_FILES = {
    "lists.yaml": (lambda: doubling("a0: &a0 [x]\n", "a{0}: &a{0} [*a{1}, *a{1}]\n"), "written out"),
    "merges.yaml": (lambda: doubling("a0: &a0 {k: v}\n", "a{0}: &a{0} {{<<: [*a{1}, *a{1}]}}\n"), "written out|nested"),
    "text.yaml": (lambda: f"a: &a {'x' * 20_000}\nb: [{'*a, ' * 1000}]", "written out"),
    "circle.yaml": (lambda: "a: &a {b: *a}", "holds itself"),
    "deep.json": (lambda: '{"a":' * 33 + "1" + "}" * 33, "nested"),
    "deeper.json": (lambda: "[" * 10**6, "nested"),
    "deep.toml": (lambda: "a." * 40 + "b = 1", "nested"),
    "large.json": (lambda: " " * (16 * 2**20 + 1), "larger than 16 MiB"),
}


@pytest.mark.parametrize("name", HUGE_FILES)
def test_a_huge_file_is_refused(name, tmp_path):
    text, message = HUGE_FILES[name]
    (tmp_path / name).write_text(text())
    with pytest.raises(ConfigError, match=message):
        make_config(tmp_path / name, {})
