import json
import os
import warnings

import pytest
from click.testing import CliRunner
from hypothesis import HealthCheck, given, settings
from hypothesis import strategies as st

from npu_probe import ProbeError, ProbeWarning, align_trace
from npu_probe.cli import main
from tests.support import ROOT, run_script
from tests.trace.traces import fork_and_join, stream, tasks_in, trace, vendor_aligner

pytestmark = pytest.mark.filterwarnings("error::npu_probe.errors.ProbeWarning")
R, W, RESET = "EVENT_RECORD_1", "EVENT_WAIT_1", "EVENT_RESET_1"
SAMPLE = ROOT.parent / "shared/data/graph_debug.json"


def end(task):
    return task["ts"] + task["dur"]


@pytest.fixture
def raw(tmp_path):
    return tmp_path / "graph.json"


@pytest.fixture
def align(raw):
    """Returns the tasks in the order given, and the arrows as pairs of their indices. Checks what always holds."""

    def align(events, **options):
        raw.write_text(json.dumps(events))
        output = align_trace(raw, **options)
        assert json.loads(raw.read_text()) == events
        assert align_trace(output).read_bytes() == output.read_bytes()
        tasks, ends = tasks_in(output), {}
        for event in json.loads(output.read_text()):
            if event["ph"] in "sf":
                (index,) = (
                    index
                    for index, task in enumerate(tasks)
                    if (task["pid"], task["tid"]) == (event["pid"], event["tid"])
                    and task["ts"] <= event["ts"] <= end(task)
                )
                ends.setdefault(event["id"], []).append((index, event["ts"]))
        assert all(tail[1] <= head[1] for tail, head in ends.values())
        return tasks, sorted((tail[0], head[0]) for tail, head in ends.values())

    return align


def test_layout(align):
    tasks, arrows = align(trace(["a", "b", R], [W, RESET, "c"]))
    times = [(0, 9.5), (9.7, 9.5), (19.4, 4.5), (0, 23.9), (24.1, 0.2), (24.5, 9.5)]
    assert [(task["ts"], task["dur"]) for task in tasks] == times
    assert arrows == [(2, 3)]


def test_a_wait_is_shortened_to_its_record_and_a_late_one_is_kept(align):
    tasks, _ = align(trace([R], [W], ["a", W]))
    assert (tasks[1]["dur"], tasks[3]["dur"]) == (4.5, 14.5)


@pytest.mark.parametrize(
    ("streams", "expected"),
    [
        ([["a", R], [W], [W]], [(1, 2), (1, 3)]),
        ([["a", R], [W, RESET], [W, RESET]], [(1, 2), (1, 4)]),
        ([[R, "a", R], [W, RESET, W, RESET]], [(0, 3), (2, 5)]),
        ([[R, RESET, "a", R], [W, W]], [(0, 4), (3, 5)]),
        ([[R, R], ["a", "b", W, RESET, W]], [(0, 4), (1, 6)]),
        ([[R, "a", R], [W, W], [W, RESET, W]], [(0, 3), (0, 5), (2, 4), (2, 7)]),
        ([[R, "a", R], [W, W, RESET, W]], [(0, 3), (0, 4), (2, 6)]),
        ([[R, W], ["a", "b", W, RESET, R]], [(0, 4), (6, 1)]),
        ([["EVENT_WAIT_2", R], ["a", R], [W, RESET, "EVENT_RECORD_2", W]], [(1, 7), (3, 4), (6, 0)]),
        ([["EVENT_RECORD_5_1", "EVENT_RECORD_6_1"], ["EVENT_WAIT_6_1"], ["EVENT_WAIT_5_1"]], [(0, 3), (1, 2)]),
        ([["NOTIFY_RECORD_1", R], [W], ["NOTIFY_WAIT_1"]], [(0, 3), (1, 2)]),
        ([["MEM_WRITE_VALUE_8", "MEM_WRITE_VALUE_1"], ["MEM_WAIT_VALUE_8"], [W]], [(0, 2), (1, 3)]),
        ([["EVENT_RECORD_x"], ["EVENT_WAIT_x"]], [(0, 1)]),
        ([[R, W]], [(0, 1)]),
    ],
)
def test_pairs(align, streams, expected):
    tasks, arrows = align(trace(*streams))
    assert arrows == expected
    assert all(end(tasks[wait]) >= end(tasks[record]) - 1e-9 for record, wait in expected)


@pytest.mark.parametrize(
    ("streams", "expected"),
    [
        ([[R, "a", R], ["a", W], [W, RESET]], [(0, 5), (2, 4)]),
        ([[R, "EVENT_WAIT_2", R], [W], ["a", W, "EVENT_RECORD_2"]], [(0, 3), (0, 5), (6, 1)]),
    ],
)
def test_pairs_that_the_dump_leaves_open_are_reported(align, streams, expected):
    with pytest.warns(ProbeWarning, match="more than one way.*EVENT_RECORD_1 on stream0"):
        assert align(trace(*streams))[1] == expected


@pytest.mark.parametrize(
    ("streams", "index"),
    [([["a", W]], 1), ([[R], [W, RESET, W]], 3), ([["EXTERNAL_EVENT_WAIT_1", RESET, R]], 0), ([["EVENT_WAIT"]], 0)],
)
def test_unmatched_waits_are_reported(align, streams, index):
    events = trace(*streams)
    with pytest.warns(ProbeWarning, match=f"1 unmatched wait.*{events[index]['name']} on stream"):
        tasks, _ = align(events)
    assert [i for i, task in enumerate(tasks) if task["args"].get("Unmatched")] == [index]
    assert tasks[index]["dur"] == events[index]["dur"]


def test_processes_share_neither_streams_nor_handles(align):
    events = [*trace([R], [W]), *stream(0, "a", R, pid="8"), *stream(1, W, pid="8")]
    tasks, arrows = align(events)
    assert (tasks[2]["ts"], arrows) == (0, [(0, 1), (3, 4)])


def test_a_long_chain_listed_backwards(raw):
    links = [[f"EVENT_WAIT_{n}", f"EVENT_RECORD_{n + 1}"] for n in reversed(range(3000))]
    raw.write_text(json.dumps(trace(*links, ["EVENT_RECORD_0"])))
    assert end(tasks_in(align_trace(raw))[1]) == pytest.approx(4.5 + 3000 * 4.7)


@pytest.mark.parametrize("before", [[[], []], [[R], [W, RESET]]])
def test_a_cycle_names_its_events_and_no_others(raw, before):
    cycle = [[*before[0], "EVENT_WAIT_2", R, "EVENT_RECORD_3"], [*before[1], W, "EVENT_RECORD_2"]]
    raw.write_text(json.dumps(trace(["EVENT_WAIT_3"], *cycle)))
    with pytest.raises(ProbeError, match="cycle") as caught:
        align_trace(raw)
    for named in ("WAIT_2 on stream1", "RECORD_2 on stream2", "WAIT_1 on stream2", "RECORD_1 on stream1"):
        assert named in str(caught.value)
    assert "WAIT_3" not in str(caught.value)
    assert os.listdir(raw.parent) == [raw.name]


def test_continued_streams_are_merged(align):
    tasks, _ = align(trace(["d"], ["c", 0], ["a", 3], ["b", 1], ["e", -1]), merge_gap=5)
    merged = sorted((task["ts"], task["name"]) for task in tasks if task["tid"] == "stream2")
    assert merged[::2] == [(0, "a"), (24.4, "b"), (48.8, "c"), (73.2, "d")]
    assert [task["args"]["Stream Id"] for task in tasks] == [2] * 7 + [4] * 2


def test_streams_that_activate_each_other_lose_no_task(align):
    tasks, _ = align(trace(["a", 1], ["b", 0], ["c", 1]))
    assert [task["tid"] for task in tasks] == ["stream0"] * 4 + ["stream2"] * 2


@pytest.mark.filterwarnings("ignore::npu_probe.errors.ProbeWarning")
def test_hashes_leave_kernel_names_only(align):
    controls = [f"{kind}_20627656278240" for kind in ("NOTIFY_RECORD", "NOTIFY_WAIT", "EXTERNAL_EVENT_WAIT")]
    tasks, _ = align(trace(["Cast_b2717900ea7de2d4_high_210000000", "MatMul_FP16_65745", "1234567", *controls]))
    assert [task["name"] for task in tasks] == ["Cast_high", "MatMul_FP16_65745", "1234567", *controls]


def test_loose_input(raw):
    metadata = {"name": "thread_name", "ph": "M", "pid": 1, "tid": 1, "args": {"name": "main"}}
    raw.write_text(json.dumps({"unit": "ns", "traceEvents": [metadata, {"name": "a"}, {"name": "b", "dur": 1}]}))
    tasks = [{"name": "a", "ph": "X", "ts": 0, "dur": 0}, {"name": "b", "ph": "X", "ts": 0.2, "dur": 1}]
    assert json.loads(align_trace(raw).read_text()) == {"unit": "ns", "traceEvents": [metadata, *tasks]}
    raw.write_bytes(b'[\n{"name":"a,]\xff"},\n]\n')
    assert tasks_in(align_trace(raw))[0]["name"] == "a,]\ufffd"
    raw.write_text("[]")
    assert align_trace(raw).read_text() == "[]"


@pytest.mark.parametrize(
    "text",
    ["", '[{"name":"a"},', "3", "[1]", "{}", "[{}]", '[{"name":"a","tid":[]}]', "[" * 10**5]
    + [f'[{{"name":"a","dur":{value}}}]' for value in ("-1", "NaN", '"1"', "1e308")],
    ids=lambda text: text[:30],
)
def test_bad_input_leaves_an_older_output(raw, text):
    raw.write_text(text)
    output = raw.with_name("graph.aligned.json")
    output.write_text("older")
    with pytest.raises(ProbeError, match=r"Cannot align .*graph\.json"):
        align_trace(raw)
    assert output.read_text() == "older"


def test_output_names(tmp_path):
    for name, expected in {"x.json": "x.aligned.json", "x": "x.aligned.json", "x.txt": "x.txt.aligned.json"}.items():
        (tmp_path / name).write_text("[]")
        assert align_trace(str(tmp_path / name)) == tmp_path / expected
    (tmp_path / "link").symlink_to(tmp_path / "x")
    for output, cause in {"x": "raw trace", "link": "raw trace", ".": "not a regular", "x/y": "be written"}.items():
        with pytest.raises(ProbeError, match=cause):
            align_trace(tmp_path / "x", tmp_path / output)


def test_a_full_disk_leaves_no_part_of_a_file(raw, monkeypatch):
    def fail(descriptor):
        raise OSError(28, "No space left on device")

    raw.write_text("[]")
    monkeypatch.setattr(os, "fsync", fail)
    with pytest.raises(ProbeError, match="No space"):
        align_trace(raw)
    assert os.listdir(raw.parent) == [raw.name]


def test_command(raw):
    raw.write_text(json.dumps(trace(["a", 1], [W])))
    output = raw.parent / "new/out.json"
    done = CliRunner().invoke(main, ["align-trace", str(raw), "-o", str(output), "--merge-gap", "1"])
    assert done.exit_code == 0 and "1 unmatched wait" in done.output
    assert tasks_in(output)[2]["ts"] == 20.4
    for arguments in ([f"{raw}.missing"], [str(raw), "--merge-gap", "-1"], [str(raw), "--merge-gap", "nan"]):
        assert CliRunner().invoke(main, ["align-trace", *arguments]).exit_code == 2


def test_needs_no_torch_and_gives_the_same_bytes_in_every_process(raw):
    raw.write_text(json.dumps(trace(["EVENT_RECORD_x", R, R], ["EVENT_WAIT_x", W, W])))
    source = """
        import sys, npu_probe
        npu_probe.align_trace("graph.json", "other.json")
        assert "torch" not in sys.modules
    """
    run_script(raw.parent, source, PYTHONHASHSEED=1)
    assert raw.with_name("other.json").read_bytes() == align_trace(raw).read_bytes()


@st.composite
def programs(draw):
    """What a host could have issued, with the true (record, wait) pairs as (stream, position)."""
    count = draw(st.integers(2, 5))
    streams, pairs = [[] for _ in range(count)], []
    some_stream = st.integers(0, count - 1)
    # Each handle has its writer and readers, and is used in any number of rounds.
    routes = draw(st.lists(st.tuples(some_stream, st.sets(some_stream, min_size=1)), min_size=1, max_size=8))
    for handle, kernels, resets in draw(
        st.lists(st.tuples(st.integers(0, len(routes) - 1), st.lists(some_stream, max_size=5), st.booleans()))
    ):
        for number in kernels:
            streams[number].append("kernel")
        writer, readers = routes[handle]
        record = writer, len(streams[writer])
        streams[writer].append(f"EVENT_RECORD_{handle}")
        for reader in sorted(readers):
            pairs.append((record, (reader, len(streams[reader]))))
            streams[reader] += [f"EVENT_WAIT_{handle}", *[f"EVENT_RESET_{handle}"] * resets, "kernel"]
    return streams, pairs, draw(st.permutations(range(count)))


fuzzed = settings(deadline=None, derandomize=True, database=None, suppress_health_check=list(HealthCheck))


@fuzzed
@given(programs())
def test_nothing_after_a_wait_starts_before_its_record_ends(align, program):
    streams, pairs, order = program
    tasks, arrows = align([event for number in order for event in stream(number, *streams[number])])
    at = {(task["args"]["Stream Id"], task["args"]["Task Id"]): task for task in tasks}
    assert len(arrows) == len(pairs)
    for record, (number, position) in pairs:
        assert all(at[number, later]["ts"] >= end(at[record]) for later in range(position + 1, len(streams[number])))


@fuzzed
@given(st.lists(st.lists(st.sampled_from([R, W, RESET, R, W, "EVENT_RECORD_2", "EVENT_WAIT_2", "a", 0, 1, 2]))))
def test_any_order_of_controls_is_aligned_for_good_or_is_a_cycle(align, streams):
    with warnings.catch_warnings():
        warnings.simplefilter("ignore", ProbeWarning)
        try:
            tasks, arrows = align(trace(*streams))
        except ProbeError as error:
            assert "form a cycle" in str(error) and ".aligned" not in str(error)
        else:
            assert all(end(tasks[wait]) >= end(tasks[record]) - 1e-9 for record, wait in arrows)


@pytest.mark.filterwarnings("ignore::npu_probe.errors.ProbeWarning")
@pytest.mark.parametrize(
    "events",
    [
        fork_and_join(1, branches=1),
        fork_and_join(20),
        trace(["a", R, 1], ["b", 2], ["EVENT_WAIT_2", "c"], [W, RESET, "d", "e", "f", "EVENT_RECORD_2"]),
        pytest.param(None, marks=pytest.mark.skipif(not SAMPLE.exists(), reason="needs a trace made on a device")),
    ],
    ids=["one fork", "many forks", "continued", "device"],
)
def test_tasks_equal_those_of_the_vendor(raw, events):
    raw.write_text(json.dumps(events) if events else SAMPLE.read_text())
    ours, theirs = tasks_in(align_trace(raw)), tasks_in(vendor_aligner()(raw, raw.with_name("vendor.json")))
    assert [(task["name"], task["tid"]) for task in ours] == [(task["name"], task["tid"]) for task in theirs]
    for field in ("ts", "dur"):
        assert [task[field] for task in ours] == pytest.approx([task[field] for task in theirs], abs=1e-6)
