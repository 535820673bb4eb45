"""Freshness, views, partly written memory, and unusual tensors."""

import random

import pytest
import torch
from torch import nn

import npu_probe
from npu_probe.recording.values import memory
from tests.cases.workloads import Fn, first_difference
from tests.support import find, only


def test_in_place_operator_has_both_values(record):
    x = torch.ones(4)
    call = only(record(None, lambda: x.mul_(3), task="tensor"))
    assert (call.inputs[0].norm, call.inputs[0].written, call.outputs[0].norm) == (2.0, True, 6.0)
    assert call.inputs[0].tensor().tolist() == [1.0] * 4


@pytest.mark.parametrize("level", ["L0", "mix"])
def test_write_through_data_shows(level, record):
    model, x = nn.Linear(4, 1, bias=False), torch.ones(4)
    nn.init.ones_(model.weight)
    dump = record(model, lambda: (model(x), model.weight.data.mul_(3), model(x)), level=level)
    assert [call.inputs[1].norm for call in find(dump, kind="module")] == [2.0, 6.0]


@pytest.mark.parametrize("look", [lambda y: y, lambda y: y.view(-1), lambda y: y.t(), lambda y: y[:, 0]])
def test_write_through_numpy_shows_and_has_no_producer(look, record):
    def run(written):
        y = torch.ones(2, 2) + 0
        seen = look(y)
        y.numpy()[0, 0] = written
        return seen.exp()

    clean, changed = (record(None, lambda w=written: run(w), task="tensor") for written in (1.0, 5.0))
    before, after = only(clean, "exp").inputs[0], only(changed, "exp").inputs[0]
    assert (before.max, before.unseen_write, before.producer is None) == (1.0, False, False)
    assert (after.max, after.unseen_write, after.producer, after.tensor().max()) == (5.0, True, None, 5.0)
    assert only(changed, "add").outputs[0].max == 1.0
    assert npu_probe.compare(changed, clean).culprits[0].cause == "unseen_write"


def test_value_is_stored_once_and_views_borrow_it(record):
    model, x = nn.Linear(256, 256, bias=False), torch.randn(1, 256)
    dump = record(model, lambda: [model(x) for _ in range(3)], task="tensor")
    transposed = find(dump, "aten.mm")[-1].inputs[1]
    assert (transposed.status, transposed.role, transposed.name) == ("view", "parameter", "weight")
    assert transposed.norm == pytest.approx(model.weight.norm().item())
    assert torch.equal(transposed.tensor(), model.weight.t())
    assert len({call.inputs[0].id for call in find(dump, "aten.mm")}) == 1
    assert sum(path.stat().st_size for path in dump.path.rglob("*.safetensors")) < 1.1 * model.weight.nbytes


@pytest.mark.parametrize("seed", range(20))
def test_each_saved_value_is_what_the_operator_saw(seed, record):
    """Random chains of views, in-place writes and NumPy writes."""
    choose, seen = random.Random(seed).choice, []
    moves = [
        lambda x: x.transpose(0, -1),
        lambda x: x[1:] if len(x) > 1 else x,
        lambda x: x[..., ::2],
        lambda x: x.reshape(x.shape[::-1]),
        lambda x: x.add_(1),
        lambda x: x * 2,
        lambda x: (x[0].zero_(), x)[1],
        lambda x: x.index_fill_(0, torch.tensor([0]), 7),
        lambda x: (x.numpy().__imul__(3), x)[1],
        lambda x: x.t_(),
        lambda x: x.view(torch.int32).view(torch.float32),
    ]

    def run():
        live = [torch.randn(6, 8)]
        for _ in range(30):
            live.append(choose(moves)(choose(live)))
            x = choose(live)
            seen.append(x.numpy().copy())
            torch.sign(x)

    for call, want in zip(find(record(None, run, task="tensor"), "sign"), seen, strict=True):
        assert (call.inputs[0].tensor().numpy() == want).all()
        assert call.inputs[0].max == want.max()


def test_uninitialised_memory_is_marked_and_never_evidence(record):
    def run(garbage):
        buffer = torch.empty(4, 8)
        buffer.numpy()[:] = garbage  # what the allocator might have left there
        buffer[:, :2] = 1.0
        (buffer * 2)[:, :2].sum()
        buffer[:, :2].exp()
        buffer[:, 2:] = 2.0
        buffer.neg()

    model = Fn(lambda _, garbage: (run(garbage[0].real), torch.ones(1))[1])
    first, second = (record(model, lambda g=garbage: model([complex(g)])) for garbage in (3, float("nan")))
    allocated = only(first, "empty").outputs[0]
    assert (allocated.status, allocated.norm, allocated.fingerprint) == ("uninitialised", None, None)
    assert only(first, "mul").inputs[0].status == "uninitialised"
    assert only(first, "exp").inputs[0].max == 1.0
    assert only(first, "neg").inputs[0].max == 2.0
    assert npu_probe.compare(first, second).verdict in ("identical", "rounding")


def test_empty_buffer_filled_by_numpy_is_measured(record):
    def run():
        buffer = torch.empty(4)
        buffer.numpy()[:] = 1.2345
        buffer.exp()

    value = only(record(None, run), "exp").inputs[0]
    assert (value.status, value.min, value.unseen_write) == ("measured", pytest.approx(1.2345), True)


def test_indexed_write_records_source_and_indices_only(record):
    cache, rows, index = torch.zeros(4096, 64), torch.ones(2, 64), torch.tensor([5, 9])
    dump = record(None, lambda: cache.index_copy_(0, index, rows), task="tensor")
    call = only(dump)
    assert [value.norm is None for value in call.inputs] == [True, False, False]
    assert (call.outputs[0].status, call.outputs[0].written) == ("deferred", True)
    assert sum(path.stat().st_size for path in dump.path.rglob("*.safetensors")) < 2000


def test_large_value_gets_a_reason_unless_it_is_a_parameter_or_named(record):
    model, x = nn.Linear(64, 64, bias=False), torch.ones(64, 64)
    given, weight = only(record(model, lambda: model(x), level="L0", max_tensor_bytes=1000)).inputs
    assert (given.norm, given.shape, weight.norm is None) == (None, (64, 64), False)
    assert "max_tensor_bytes" in given.reason
    named = only(record(model, lambda: model(x), level="L0", max_tensor_bytes=1000, tensors="Linear"))
    assert torch.equal(named.inputs[0].tensor(), x)


def test_freed_storage_is_not_read(record):
    model, x = nn.Identity(), torch.ones(1 << 20)
    x.untyped_storage().resize_(0)
    assert "freed" in only(record(model, lambda: model(x))).inputs[0].reason


DTYPES = {
    dtype
    for dtype in vars(torch).values()
    if isinstance(dtype, torch.dtype) and "qint" not in str(dtype).replace("quint", "qint")
}


@pytest.mark.filterwarnings("ignore")
@pytest.mark.parametrize("dtype", sorted(DTYPES, key=str), ids=str)
def test_every_dtype_reads_back_bit_for_bit(dtype, record):
    raw = torch.randint(2 if dtype is torch.bool else 256, (3, 4 * dtype.itemsize), dtype=torch.uint8)
    whole, model = raw.view(dtype), nn.Identity()
    given = [whole, whole[1:], whole[0, 0], whole[:0], whole.t()]
    values = only(record(model, lambda: model(given), level="L0", task="tensor")).inputs
    by_element = raw.view(3, 4, -1)
    wanted = [by_element, by_element[1:], by_element[0, 0], by_element[:0], by_element.transpose(0, 1)]
    for value, tensor, want in zip(values, given, wanted, strict=True):
        got = value.tensor()
        assert (got.dtype, got.shape, value.stride) == (dtype, tensor.shape, tensor.stride())
        assert not got.numel() or got.reshape(-1).view(torch.uint8).tolist() == want.reshape(-1).tolist()


def test_conjugate_and_negative_views_are_resolved(record):
    z = torch.tensor([1 + 2j, 3 - 4j])
    given = [z.conj(), z.conj().imag, torch.ones(3).expand(2, 3)]
    calls = find(record(None, lambda: [torch.clone(x) for x in given], task="tensor"), "clone")
    assert first_difference(given, [call.inputs[0].tensor() for call in calls]) is None


UNUSUAL = {
    "sparse_coo": (lambda x: x.to_sparse(), 2.0),
    "sparse_csr": (lambda x: x.to_sparse_csr(), 2.0),
    "mkldnn": (lambda x: x.to_mkldnn(), 2.0),
    "nested": (lambda x: torch.nested.nested_tensor(list(x)), 2.0),
    "jagged": (lambda x: torch.nested.nested_tensor(list(x), layout=torch.jagged), 2.0),
    "quantized": (lambda x: torch.quantize_per_tensor(x, 0.5, 0, torch.qint8), 2.0),
    "meta": (lambda x: x.to("meta"), None),
    "ZeroTensor": (lambda x: torch._efficientzerotensor(x.shape), None),
}


@pytest.mark.filterwarnings("ignore")
@pytest.mark.parametrize("kind", UNUSUAL)
def test_unusual_layout_is_not_saved_and_says_why(kind, record):
    make, norm = UNUSUAL[kind]
    model, x = nn.Identity(), make(torch.ones(2, 2))
    dump = record(model, lambda: model(x), task="tensor")
    value = only(dump, kind="module").inputs[0]
    assert (value.norm, value.tensor()) == (norm, None)
    assert kind.replace("jagged", "nested") in value.reason
    assert any(value.reason in warning for warning in dump.warnings)


def test_structure_task_reads_no_data(record):
    model = nn.Linear(3, 2)
    dump = record(model, lambda: model(torch.ones(4, 3)).sum().backward(), task="structure")
    values = [value for call in dump.records() for value in (*call.inputs, *call.outputs)]
    assert {(value.norm, value.fingerprint) for value in values} == {(None, None)}
    assert only(dump, kind="module", phase="forward").outputs[0].shape == (4, 2)
    assert npu_probe.compare(dump, dump).verdict == "inconclusive"


def test_large_constants_are_not_stale_at_level_l0(record):
    model = Fn(lambda s, x: x + s.weight + s.total, weight=nn.Parameter(torch.ones(100, 100)))
    with torch.inference_mode():
        model.register_buffer("total", torch.zeros(100, 100))

    @torch.inference_mode()
    def run():
        model(torch.ones(1))
        model.weight.data.mul_(2)
        model.total[3, 3] = 5
        model(torch.ones(1))

    assert [value.max for value in find(record(model, run, level="L0"))[1].inputs] == [1.0, 2.0, 5.0]


def test_resize_keeps_what_was_written(record):
    dump = record(None, lambda: torch.ones(8).resize_(16)[:8].exp())
    assert only(dump, "exp").inputs[0].max == 1.0


def test_filling_a_tensor_row_by_row_takes_linear_work(record):
    def ranges_looked_at(rows):
        x, out = torch.ones(rows, 2), torch.zeros(rows, 2)
        memory.byte_range.cache_clear()
        record(None, lambda: [out[t].copy_(x[t]) for t in range(rows)])
        return sum(memory.byte_range.cache_info()[:2])

    assert ranges_looked_at(1000) < 12 * ranges_looked_at(100)


@pytest.mark.parametrize("seed", range(5))
def test_a_write_forgets_exactly_the_values_that_it_overlaps(seed):
    rng, held, expected = random.Random(seed), memory.Memory(None, 0), set()
    for _ in range(3000):
        offset, size = rng.randrange(4000), rng.choice([1, 1, 2, 3, 8, 31, 32, 33, 200])
        geometry = (offset, (size,), (1,), torch.uint8)
        if rng.random() < 0.3:
            held.overwrite(geometry, 5000, whole=True)
            expected = {each for each in expected if each[0] >= offset + size or each[0] + each[1][0] <= offset}
            assert held.values.keys() == expected
        held.values[geometry] = None
        expected.add(geometry)
    assert held.index is not None


def test_the_pieces_of_an_unsafe_split_are_views(record):
    """The gates of a recurrent cell are such pieces, and are changed in place."""
    model = nn.LSTMCell(8, 8)
    dump = record(model, lambda: model(torch.randn(2, 8)))
    assert only(dump, "unsafe_split").outputs[0].id == find(dump, "sigmoid_")[0].inputs[0].id
