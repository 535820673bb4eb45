"""Checks of any accelerator. As a program it checks the fake npu, which must not enter pytest's process."""

import threading
from concurrent.futures import ThreadPoolExecutor

import pytest
import torch

from npu_probe.summary import batches, operators
from npu_probe.summary.measure import COPY_BYTES, PendingSummary, Placement, prepare_for_capture, summarize
from npu_probe.summary.transfer import fetch, snapshot
from tests import fake_npu
from tests.summary.support import assert_agree, normal, random_bits, summary_of, with_specials

VIEWS = [lambda x: x, lambda x: x.t(), lambda x: x[1:, ::2], lambda x: x[1:], lambda x: x[:5, :7], lambda x: x[2, 3]]


def on_writer(function, *args):
    with ThreadPoolExecutor(1) as pool:
        return pool.submit(function, *args).result()


def samples(device):
    """Pairs of equal tensors, on the CPU and on the device."""
    x = normal(301, 333)
    bases = [with_specials(x.to(dtype)) for dtype in (torch.float32, torch.bfloat16, torch.float16)]
    bases += [random_bits(x.numel(), dtype).view(x.shape) for dtype in (torch.int64, torch.int8, torch.bool)]
    bases += [torch.complex(x, -x), x * 1e-30]
    pairs = [(view(base), view(base.to(device))) for base in bases for view in VIEWS]
    return pairs + [(base, base.to(device)) for base in (normal(operators.CHUNK + 5), torch.empty(0, 3))]


def check_summaries(pairs):
    results = [summarize(x) for _, x in pairs]
    fetched = iter(on_writer(fetch, [result for result in results if isinstance(result, PendingSummary)]))
    for (host, _), result in zip(pairs, results, strict=True):
        summary = next(fetched) if isinstance(result, PendingSummary) else result
        assert_agree(summary, summary_of(host), host.numel())


def check_placements(pairs):
    for host, x in pairs[: len(VIEWS)]:
        placement = Placement([size + 9 for size in x.shape], [4] * x.dim())
        (summary,) = on_writer(fetch, [summarize(x, placement)])
        assert_agree(summary, summary_of(host, placement=placement), host.numel())


def check_later_writes_do_not_show(pairs):
    for host, original in pairs[:-1]:
        x = original.clone()
        pending, copy = summarize(x), snapshot(x)
        x.zero_()
        assert on_writer(fetch, [pending])[0].fingerprint == summary_of(host).fingerprint
        assert on_writer(copy.wait).tobytes() == snapshot(host).wait().tobytes()
        assert copy.nbytes == host.nbytes


CHECKS = [check_summaries, check_placements, check_later_writes_do_not_show]


def equals_cpu_without_waiting(log):
    pairs = samples("npu")
    log.clear()
    state = torch.get_rng_state()
    for check in CHECKS:
        check(pairs)
    assert log.blocking_on(threading.current_thread()) == []
    assert torch.equal(state, torch.get_rng_state())

    small, large = normal(1000).to("npu"), normal(100_000).to("npu")
    for x in (small, large, large.int(), large.view(100, -1).t()):
        pending = summarize(x)  # the first opens a batch
        log.clear()
        summarize(x)
        assert len(log.launches) == 1, log.launches
    pending = [summarize(x) for x in (small, large) * 10]
    log.clear()
    fetch(pending)
    assert not log.launches and log.blocking_on(threading.current_thread()).count("copy to the host") == 2


def full_arenas_equal_the_cpu(log):
    """An arena that fills up is reduced on the device. One that the writer closes is summarised on the host."""
    pairs = [(host, x) for host, x in samples("npu") if x.nbytes > COPY_BYTES]
    placed = [(host, x, Placement([size + 9 for size in x.shape], [4] * x.dim())) for host, x in pairs[:12]]
    cases = [(host, x, None) for host, x in pairs] + placed
    cases += [(host, host.to("npu"), None) for host in (normal(2**16).abs() + 1, -normal(9001).abs() - 1)]
    pending = [summarize(x, placement) for _, x, placement in cases]
    for batch in list(batches.open_batches.values()):
        batch.close(on_its_stream=True)
    assert (
        sum(batch.data.nbytes for batch in {each.batch for each in pending}) < sum(x.nbytes for _, x, _ in cases) / 20
    )
    for (host, _, placement), summary in zip(cases, on_writer(fetch, pending), strict=True):
        assert_agree(summary, summary_of(host, placement=placement), host.numel())


def captures(log):
    host = with_specials(normal(100_000))
    x, expected = host.to("npu"), summary_of(host)

    def captured():
        log.capturing = True
        with torch.npu.stream(torch.npu.Stream()):
            pending, copy = summarize(x), snapshot(x)
            batches.close_captured(is_capturing_still=True)
        log.capturing = False
        assert copy.wait().tobytes() == host.numpy().tobytes()
        return pending

    assert fetch([captured()]) == [expected]  # the device has no constants yet
    prepare_for_capture(x.device)
    pending = captured()
    assert pending.batch.data.nbytes < x.nbytes / 50
    assert_agree(fetch([pending])[0], expected, len(host))


def integers_that_saturate_give_no_fingerprint(log):
    def saturating(func, args, kwargs):
        result = func(*args, **kwargs)
        return result.clamp(-(2**53), 2**53) if result.dtype is torch.int64 and "mul" in str(func) else result

    log.intercept = saturating
    host = with_specials(normal(operators.CHUNK))
    with torch.npu.stream(torch.npu.Stream()):  # each stream has a trial of its own
        (summary,), expected = fetch([summarize(host.to("npu"))]), summary_of(host)
    assert (summary.fingerprint, summary.left_out) == (None, None)
    assert "integer operators" in summary.reason
    assert (summary.norm, summary.nan_count) == (pytest.approx(expected.norm), expected.nan_count)


def behaves_like_a_device(log):
    layer = torch.nn.TransformerEncoderLayer(16, 2, 32, dropout=0.0)
    x = normal(5, 2, 16)
    expected = layer(x).detach()
    output, threads = layer.to("npu")(x.to("npu")), []
    output.register_hook(lambda _: threads.append(threading.current_thread()))
    output.sum().backward()
    assert threads != [threading.current_thread()]
    assert layer.linear1.weight.grad.device.type == "npu"
    assert output[1:].untyped_storage() is output.untyped_storage()
    assert output.double().dtype == torch.float32
    log.clear()
    output.sum().item()
    torch.testing.assert_close(output.cpu(), expected)
    assert len(log.blocking_on(threading.current_thread())) == 2


SCENARIOS = [
    captures,
    behaves_like_a_device,
    equals_cpu_without_waiting,
    full_arenas_equal_the_cpu,
    integers_that_saturate_give_no_fingerprint,
]

if __name__ == "__main__":
    for scenario in SCENARIOS:
        scenario(fake_npu.install())
