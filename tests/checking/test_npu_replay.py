"""torch_npu's operators under their real schemas: recorded with stand-in kernels, and then replayed."""

import functools
import runpy
import sys

import pytest
import torch
from torch.utils._pytree import tree_map_only

from tests.checking import npu_kernels as npu
from tests.checking.npu_kernels import KERNELS, LAYOUTS, installed

pytestmark = [pytest.mark.slow, pytest.mark.filterwarnings("ignore::npu_probe.ProbeWarning")]
BF16, E4M3, E8M0 = torch.bfloat16, torch.float8_e4m3fn, 293
CAUSAL = torch.ones(32, 32, dtype=torch.bool).triu(1)  # stands for the fixed pattern of 2048 tokens


def floats(*shape, dtype=BF16):
    return torch.randn(shape).to(dtype)


def bytes_(*shape):
    return torch.randint(-128, 128, shape, dtype=torch.int8)


def scales(*shape, size=0.01, dtype=torch.float32):
    return ((torch.rand(shape) + 0.5) * size).to(dtype)


def powers(*shape):
    return torch.randint(124, 130, shape, dtype=torch.uint8)


def call(*args, kernel=None, **kwargs):
    return args, kwargs, kernel


def returning(*results):
    return lambda **_: tree_map_only(torch.Tensor, torch.clone, results if len(results) > 1 else results[0])


def computed(function, *args):
    """A call whose results are computed beforehand."""
    results = function(*args)
    return call(*args, kernel=returning(*results if isinstance(results, tuple) else [results]))


def matmul_calls():
    shapes = [(6,), (5, 6), (3, 5, 6), (1, 5, 6), (2, 1, 5, 6)], [(6,), (6, 7), (3, 6, 7), (1, 6, 7), (2, 3, 6, 7)]
    for left in shapes[0]:
        for right in shapes[1]:
            a, b = floats(*left), floats(*right)
            yield computed(npu.matmul_backward, torch.randn_like(a @ b), a, b, [True, True])
    yield computed(npu.matmul_backward, floats(5, 7), floats(5, 6), floats(6, 7), [False, True])
    yield computed(npu.matmul_backward, floats(5), floats(5, 6), floats(6), [True, False])


def norm_backward_calls():
    for gamma in floats(32), floats(4, 32):
        x = floats(6, 4, 32)
        rstd = (x.float().square().mean(list(range(-gamma.dim(), 0)), keepdim=True) + 1e-6).rsqrt()
        yield computed(npu.rms_norm_backward, floats(6, 4, 32), x, gamma, rstd)


def dynamic_quant_calls():
    x = floats(64, 256)
    x[3] = 0
    x[4] = torch.arange(256).clamp(max=254) / 2  # every other element lies on a tie
    yield call(x)
    yield call(x.half().view(2, 32, 256), smooth_scales=scales(256, size=1, dtype=torch.half), dst_type=1)
    yield call(x, smooth_scales=scales(3, 256, size=1, dtype=BF16), group_index=torch.tensor([9, 9, 64]).int())
    for code in 16, 24, 291:
        yield call(x, dst_type=code)
    yield call(x, dst_type=292, quant_mode="pertensor")


def mx_quant_calls():
    x = (floats(70, 96) * torch.logspace(-6, 6, 70)[:, None]).to(BF16)
    x[5, :32] = 0
    for options in {"dst_type": 24}, {"dst_type": 291, "axis": 0}, {"dst_type": 292, "scale_alg": 1, "block_size": 64}:
        yield call(x, **options)
    yield call(x)
    yield call(x.view(2, 35, 96), axis=-2, round_mode="round")
    yield call(x, dst_type=297)


def quant_matmul_calls():
    a, b, whole = bytes_(12, 160), bytes_(160, 24), torch.randint(-9000, 9000, (24,), dtype=torch.int32)
    yield call(a, b, scales(24, dtype=BF16), pertoken_scale=scales(12), bias=floats(24), output_dtype=15)
    yield call(a, b, scales(24), pertoken_scale=scales(12), bias=whole, output_dtype=5)
    yield call(a.view(2, 6, 160), b, scales(24), bias=whole, output_dtype=5)
    yield call(a, b, npu.packed_scale(scales(24)), bias=whole, output_dtype=5)
    yield call(a, b, scales(24, size=1e-3), offset=floats(24).float() * 9)
    yield call(a, b, npu.packed_scale(scales(1, size=1e-3), torch.tensor([-5.0])), output_dtype=1)
    yield call(a, b, scales(24), bias=whole, output_dtype=3)
    a, b = floats(12, 160, dtype=E4M3), floats(160, 24, dtype=E4M3)
    yield call(a, b, scales(1), pertoken_scale=scales(1), output_dtype=15)
    yield call(a, b, scales(2, 1), pertoken_scale=scales(12, 2), group_sizes=[1, 128, 128], output_dtype=15)
    more = {"scale_dtype": E8M0, "pertoken_scale_dtype": E8M0, "group_sizes": [1, 1, 32], "output_dtype": 15}
    yield call(a, b, powers(3, 24, 2), pertoken_scale=powers(12, 3, 2), bias=floats(24).float(), **more)


def grouped_calls():
    x, w, sizes = floats(12, 64), floats(4, 64, 16), torch.tensor([5, 0, 3, 4])
    rows = {"split_item": 2, "group_type": 0, "group_list": sizes, "group_list_type": 1}
    yield call([x], [w], bias=[floats(4, 16).float()], **rows)
    yield call([x], [w], **rows | {"group_list": torch.tensor([2, 2, 5, 7]), "group_list_type": 0})  # rows are left
    yield call([x], list(w), **rows)
    yield call([x[:5], x[5:]], [w[0], w[1]], bias=[floats(16), floats(16)], group_type=-1)
    yield call([x.T], [floats(12, 16)], **rows | {"group_type": 2})
    steps = {"antiquant_scale": [scales(4, 16, dtype=BF16)], "antiquant_offset": [floats(4, 16)]}
    yield call([x], [bytes_(4, 64, 16)], **steps, **rows)
    a, b = bytes_(12, 64), bytes_(4, 64, 16)
    for act in 0, 1, 2, 5:
        yield call([a], [b], scale=[scales(4, 16)], per_token_scale=[scales(12)], output_dtype=15, act_type=act, **rows)
    pairs = {"group_list": torch.tensor([[2, 5], [0, 4], [1, 0], [3, 0]]), "group_list_type": 2}
    yield call([a], [b], output_dtype=3, **rows | pairs)
    yield call([a], [b], scale=[npu.packed_scale(scales(4, 16, size=1e-3))], **rows)
    a, b, more = x.to(E4M3), w.to(E4M3), {"scale_dtype": E8M0, "per_token_scale_dtype": E8M0, "output_dtype": 15}
    yield call([a], [b], scale=[powers(4, 1, 16, 2)], per_token_scale=[powers(12, 1, 2)], **more, **rows)
    by_group = {"scale": [scales(4)], "per_token_scale": [scales(4)], "output_dtype": 15}
    yield call([a.T], [floats(12, 16, dtype=E4M3)], **by_group, **rows | {"group_type": 2})


def scatter_calls(**mode):
    key, slots = floats(6, 2, 32), torch.tensor([17, 3, -1, 30, 0, -1], dtype=torch.int32)
    shapes = [(4, 8, 2, 32)] if mode else [(4, 4, 8, 16), (4, 2, 1, 8, 32)]
    for shape in shapes:
        cache = floats(*shape)
        cache.view(-1)[-1] = torch.nan  # a leftover
        yield call(key, floats(6, 2, 32), cache, floats(*shape), slots, **{k: v for k, v in mode.items() if v})


def training_calls(backward):
    """In TND the sequences have 3 and 9 tokens. The last case is one step of ring attention, with half of the keys."""
    for layout, order, keys in ("SBH", "", 12), ("BSND", "", 12), ("TND", "", 12), ("TND", "TND", 12), ("BNSD", "", 6):
        batch, lay = 1 if layout == "TND" else 2, LAYOUTS[layout]
        q, dy, k, v = (floats(batch, heads, 12, 16) for heads in (4, 4, 2, 2))
        seen = torch.ones(12, 12, dtype=torch.bool).tril()
        options = {"atten_mask": CAUSAL, "sparse_mode": 2, "softmax_layout": order}
        if layout == "TND":
            seen[3:, :3] = False
            options |= {"actual_seq_qlen": [3, 12], "actual_seq_kvlen": [3, 12]}
        result, largest, logsumexp = npu.attend(q, k, v, seen, 0.25)
        statistics = [each.expand(-1, -1, -1, 8) for each in (largest, (logsumexp - largest).exp())]
        if layout == "TND":
            by_sequence = (torch.cat([x[:, :, :3].flatten(), x[:, :, 3:].flatten()]).view(12, 4, 8) for x in statistics)
            statistics = list(map(lay, statistics) if order else by_sequence)
        result, empty = lay(result).to(BF16), torch.empty(0)
        if not backward:
            kernel = returning(result, *(each.contiguous() for each in statistics), empty, 0, 0, 0)
            yield call(lay(q), lay(k), lay(v), 4, layout, scale=0.25, kernel=kernel, **options)
            continue

        def forward(q, k, v, k_elsewhere, v_elsewhere, q_elsewhere, seen=seen, keys=keys):
            pairs = [(q, k), (q_elsewhere, k_elsewhere)]
            scores = torch.cat([a @ b.repeat_interleave(2, 1).mT for a, b in pairs], -1) / 4
            return scores.where(seen, -torch.inf).softmax(-1) @ torch.cat([v, v_elsewhere], 2).repeat_interleave(2, 1)

        here, elsewhere = [q, k[:, :, :keys], v[:, :, :keys]], [k[:, :, keys:], v[:, :, keys:], q]
        grads = [lay(each).to(BF16) for each in npu.gradients(forward, dy, *here, *elsewhere)[:3]]
        options |= {"softmax_max": statistics[0], "softmax_sum": statistics[1], "attention_in": result}
        kernel = returning(*grads, empty, empty)
        yield call(*map(lay, here), lay(dy), 4, layout, scale_value=0.25, kernel=kernel, **options)


def paged(tokens, table):
    """[batch, heads, 16 tokens, channels] as [blocks, 8 tokens, heads, channels]. Block 0 holds leftovers."""
    cache = torch.full((len(table) * 2 + 1, 8, *tokens.shape[1::2]), torch.nan if tokens.is_floating_point() else 99)
    cache = cache.to(tokens.dtype)
    cache[table.flatten().long()] = tokens.transpose(1, 2).reshape(-1, *cache.shape[1:])
    return cache


TABLE, LENGTHS = torch.tensor([[4, 2], [1, 6], [5, 3]], dtype=torch.int32), [13, 0, 7]


def visible(tokens, window=99):
    """Each query is among the last `tokens` of its sequence."""
    behind = (torch.tensor(LENGTHS).view(3, 1, 1, 1) - tokens + torch.arange(tokens)[:, None]) - torch.arange(16)
    return (behind >= 0) & (behind <= window)


def inference_calls():
    k, v, k_rope = floats(3, 2, 16, 32), floats(3, 2, 16, 32), floats(3, 2, 16, 16)
    common = {"num_heads": 4, "num_key_value_heads": 2, "scale": 0.2, "softmax_lse_flag": True}

    def case(layout, q, caches, seen, keys=k, values=v, **options):
        result, _, logsumexp = npu.attend(q, keys, values, seen, 0.2)
        given, returned = (layout.split("_") * 2)[:2]
        result = result.where(seen.any(-1, keepdim=True), 1e4)
        logsumexp = LAYOUTS["TND"](logsumexp) if "T" in given else logsumexp
        q, q_rope = (LAYOUTS[given](each).contiguous() for each in (q[..., :32], q[..., 32:]))
        options |= {"query_rope": q_rope} if "key_rope" in options else {}
        kernel = returning(LAYOUTS[returned](result).to(BF16).contiguous(), logsumexp.contiguous())
        return call(q, *caches, input_layout=layout, kernel=kernel, **common | options)

    q, step = floats(3, 4, 4, 32), floats(3, 4, 1, 32)
    causal, lengths = {"atten_mask": CAUSAL, "sparse_mode": 3}, {"actual_seq_lengths_kv": LENGTHS}
    for layout in "BSH", "BNSD_BSND", "BSND_NBSD":
        yield case(layout, q, map(LAYOUTS[layout.split("_")[0]], (k, v)), visible(4), **causal, **lengths)
    own = torch.rand(3, 1, 4, 16) < 0.7
    padded = own & (torch.arange(4)[:, None] < torch.tensor([4, 2, 3]).view(3, 1, 1, 1))
    yield case("BNSD", q, (k, v), padded, atten_mask=~own, actual_seq_lengths=[4, 2, 3])
    yield case("BNSD", step, (k, v), own[:, :, :1], atten_mask=~own[:, 0, 0])
    packed = [torch.cat([each[n, :, :length] for n, length in enumerate(LENGTHS)], 1) for each in (k, v)]
    ends = {"actual_seq_lengths": [4, 8, 12]}
    yield case("NTD_TND", q, packed, visible(4), **causal, **ends, actual_seq_lengths_kv=[13, 13, 20])
    pages = {"block_table": TABLE, "block_size": 8} | lengths
    flat = [paged(each, TABLE).flatten(2) for each in (k, v)]
    yield case("TND", q, flat, visible(4), **causal, **ends, **pages)
    window = causal | {"sparse_mode": 4, "pre_tokens": 3, "next_tokens": 0}
    yield case("TND", q, flat, visible(4, 3), **window, **ends, **pages)
    by_head = [paged(each, TABLE).transpose(1, 2).contiguous() for each in (k, v, k_rope)]
    with_rope = {"keys": torch.cat([k, k_rope], -1), "key_rope": by_head[2]}
    yield case("TND_NTD", floats(3, 4, 4, 48), by_head[:2], visible(4), **with_rope, **causal, **ends, **pages)
    small, steps = [bytes_(3, 2, 16, 32) for _ in "kv"], [scales(2, 1, 32, dtype=BF16) for _ in "kv"]
    nz = [paged(each, TABLE).unflatten(-1, (2, 16)).permute(0, 2, 3, 1, 4).contiguous() for each in small]
    real = [a * b.float() for a, b in zip(small, steps, strict=True)]
    yield case(
        "BNSD", step, nz, visible(1), *real, key_antiquant_scale=steps[0], value_antiquant_scale=steps[1], **pages
    )


def into_buffers(case):
    args, kwargs, kernel = case

    def write(out, **_):
        return tuple(buffer.copy_(result) for buffer, result in zip(out, kernel(), strict=True))

    out = [torch.zeros_like(each) for each in kernel()]
    return call(*args, **kwargs, out=out, workspace=torch.zeros(64, dtype=torch.uint8), kernel=write)


def paged_attention_calls():
    q, k, v = floats(3, 4, 1, 32), floats(3, 2, 16, 32), floats(3, 2, 16, 32)
    result = npu.attend(q, k, v, visible(1), 0.2)[0][:, :, 0]

    def kernel(out, **_):
        out[::2] = result[::2]  # the second sequence is padding

    lengths, out = torch.tensor(LENGTHS, dtype=torch.int32), torch.full((3, 4, 32), 1e4, dtype=BF16)
    yield call(q[:, :, 0], paged(k, TABLE), paged(v, TABLE), 2, 4, 0.2, TABLE, lengths, out, kernel=kernel)


CALLS = {
    "aten.matmul_backward.default": matmul_calls,
    "npu.npu_add_rms_norm.default": lambda: [
        call(floats(6, 4, 32), floats(6, 4, 32), floats(32)),
        call(floats(6, 4, 32), floats(6, 4, 32), floats(4, 32), 0.5),
    ],
    "npu.npu_rms_norm_backward.default": norm_backward_calls,
    "npu.npu_swiglu_backward.default": lambda: [
        computed(npu.swiglu_backward, floats(8, 16), floats(8, 32), -1),
        computed(npu.swiglu_backward, floats(4, 9), floats(8, 9), 0),
    ],
    "npu.npu_rotary_mul_backward.default": lambda: [
        computed(npu.rotary_mul_backward, floats(2, 6, 16), floats(2, 6, 16), floats(6, 16), floats(6, 16), mode)
        for mode in ("half", "interleave")
    ],
    "npu.npu_dtype_cast.default": lambda: [call(floats(99).float() * 9, code) for code in (15, 5, 3)],
    "npu._npu_dtype_cast_backward.default": lambda: [call(floats(99), torch.float32)],
    "npu.npu_dynamic_quant.default": dynamic_quant_calls,
    "npu.npu_dynamic_mx_quant.default": mx_quant_calls,
    "npu.npu_quant_matmul.default": quant_matmul_calls,
    "npu.npu_grouped_matmul.default": grouped_calls,
    "npu.npu_grouped_matmul.List": lambda: [
        call([floats(9, 32)], [floats(32, 8), floats(32, 8)], group_list=[4, 9], split_item=split, output_dtype=BF16)
        for split in (0, 3)
    ],
    "npu.npu_scatter_pa_kv_cache.default": lambda: [*scatter_calls(), *scatter_calls(cache_mode="Norm")],
    "atb._npu_reshape_and_cache.default": lambda: scatter_calls(cache_mode=None),
    "npu.npu_fusion_attention.default": lambda: training_calls(backward=False),
    "npu.npu_fusion_attention_grad.default": lambda: training_calls(backward=True),
    "npu.npu_fused_infer_attention_score.default": inference_calls,
    "npu.npu_fused_infer_attention_score.out": lambda: map(into_buffers, list(inference_calls())[6:8]),
    "atb._npu_paged_attention.default": paged_attention_calls,
}


@pytest.fixture
def recorded(record):
    """Records the calls. The operator is gone again when they are replayed, as on a machine without torch_npu."""

    def recorded(name, calls, wrap=lambda kernel: kernel, task="tensor"):
        current = []

        def run():
            for args, kwargs, kernel in calls:
                current[:] = [wrap(kernel or KERNELS[name])]
                op(*args, **kwargs)

        with installed(name, lambda **arguments: current[0](**arguments)) as op:
            return record(None, run, task=task)

    return recorded


def made(name):
    torch.manual_seed(0)
    return list(CALLS[name]())


def spoiled(kernel, which=0):
    """One result is 5% too large or, if it is of one byte or an integer, has one element that is one step off."""

    def faulty(**arguments):
        results = kernel(**arguments)
        written = [arguments.get("out", arguments.get("value_cache"))]
        found = written if results is None else [results] if isinstance(results, torch.Tensor) else results
        result = [each for each in found if each is not None][which]
        if result.is_floating_point() and result.itemsize > 1:
            result.mul_(1.05)
        else:
            (result.view(torch.uint8) if result.itemsize == 1 else result)[(0,) * result.dim()] ^= 1
        return results

    return faulty


def failed_calls(report):
    return sum(each["calls"] for each in report["culprits"])


@pytest.mark.parametrize("name", CALLS)
def test_healthy_kernels_pass_and_faulty_ones_fail(name, recorded, replay):
    report = replay(recorded(name, calls := made(name)))
    assert (report["culprits"], report["unchecked"]) == ([], [])
    assert report["verdict"] == "rounding" and report["coverage"]["checked"] == len(calls)
    assert failed_calls(replay(recorded(name, made(name), spoiled))) == len(calls)


@pytest.mark.parametrize(
    ("packet", "which"),
    [
        *[("aten.matmul_backward", -1), ("npu.npu_add_rms_norm", 1), ("npu.npu_add_rms_norm", 2)],
        *[("npu.npu_rms_norm_backward", 1), ("npu.npu_dynamic_mx_quant", 1), ("npu.npu_fusion_attention", 1)],
        *[("npu.npu_fusion_attention", 2), ("npu.npu_fusion_attention_grad", 1), ("npu.npu_fusion_attention_grad", 2)],
        ("npu.npu_fused_infer_attention_score", 1),
    ],
)
def test_further_results_are_checked_too(packet, which, recorded, replay):
    calls = made(name := f"{packet}.default")[-3:]
    assert failed_calls(replay(recorded(name, calls, functools.partial(spoiled, which=which)))) == len(calls)


@pytest.mark.parametrize("packet", ["npu_dynamic_quant", "npu_grouped_matmul", "npu_scatter_pa_kv_cache"])
def test_they_are_checked_while_the_model_runs(packet, recorded, replay):
    name = f"npu.{packet}.default"
    assert replay(recorded(name, made(name), task="check"))["verdict"] == "rounding"
    assert failed_calls(replay(recorded(name, calls := made(name), spoiled, task="check"))) == len(calls)


@pytest.mark.parametrize("task", ["tensor", "check"])
def test_a_decode_step_into_new_buffers_passes(task, record, replay):
    """As vllm-ascend calls it: with a workspace from the operator's getter, and no logsumexp."""
    args, kwargs, kernel = made("npu.npu_fused_infer_attention_score.default")[6]
    result, kwargs = kernel()[0], kwargs | {"softmax_lse_flag": False}

    def write(out, workspace, **_):
        workspace.fill_(1)
        return out[0].copy_(result), out[1]

    def step():
        out = [torch.empty_like(result), torch.empty(1)]
        attention(*args, **kwargs, workspace=getter(*args, **kwargs), out=out)

    scratch = returning(torch.zeros(64, dtype=torch.uint8))
    with (
        installed("npu.npu_fused_infer_attention_score.out", write) as attention,
        installed("npu._npu_fused_infer_attention_score_get_max_workspace.default", scratch) as getter,
    ):
        report = replay(record(None, step, task=task))
    assert (report["verdict"], report["coverage"]["checked"], report["notes"]) == ("rounding", 1, [])


def many_sequences(ends):
    """Attention over 70 sequences, whose kernel goes by `ends` and not by the lengths that it is given."""
    torch.manual_seed(0)
    q, k, v, given = floats(70, 2, 16), floats(140, 2, 16), floats(140, 2, 16), list(range(2, 141, 2))
    parts = zip(q.split(1), k.tensor_split(ends[:-1]), v.tensor_split(ends[:-1]), strict=True)
    attend = torch.nn.functional.scaled_dot_product_attention
    result = torch.cat([attend(*(each.transpose(0, 1).float() for each in part)).transpose(0, 1) for part in parts])
    options = {"actual_seq_lengths": list(range(1, 71)), "actual_seq_lengths_kv": given, "input_layout": "TND"}
    return call(q, k, v, num_heads=2, scale=0.25, kernel=returning(result.to(BF16), torch.zeros(0)), **options)


@pytest.mark.parametrize("task", ["tensor", "check"])
def test_attention_over_more_sequences_than_a_record_lists(task, recorded, replay, tmp_path, monkeypatch):
    name, ends = "npu.npu_fused_infer_attention_score.default", list(range(2, 141, 2))
    healthy, faulty = many_sequences(ends), many_sequences([*ends[:-2], 139, 140])
    assert replay(recorded(name, [healthy], task=task))["verdict"] == "rounding"
    (script,) = replay(recorded(name, [faulty], task=task), "--repro", tmp_path / "repro")["repro"]
    monkeypatch.setattr(sys, "argv", [script])
    monkeypatch.setattr(sys, "path", list(sys.path))
    with installed(name, lambda **given: many_sequences(given["actual_seq_lengths_kv"])[2]()):
        assert runpy.run_path(script)["main"]() == 0


def with_scale_times(factor):
    def kernel(**arguments):
        y, scale = npu.dynamic_quant(**arguments)
        return y, scale * factor

    return kernel


@pytest.mark.parametrize(
    ("kernel", "verdict"),
    [
        (functools.partial(npu.dynamic_quant, rounding=lambda y: (y + 0.5).floor()), "rounding"),
        (functools.partial(npu.dynamic_quant, rounding=lambda y: y.half().round()), "rounding"),
        (functools.partial(npu.dynamic_quant, rounding=lambda y: y.bfloat16().round()), "diverged"),
        (functools.partial(npu.dynamic_quant, rounding=torch.trunc), "diverged"),
        (functools.partial(npu.dynamic_quant, largest=127.5), "diverged"),
        (with_scale_times(1 + 2e-7), "rounding"),
        (with_scale_times(1.0002), "diverged"),
    ],
)
def test_a_tie_may_go_either_way_but_a_scale_must_be_right(kernel, verdict, recorded, replay):
    name = "npu.npu_dynamic_quant.default"
    assert replay(recorded(name, made(name)[:1], lambda _: kernel))["verdict"] == verdict


def test_a_gradient_of_a_shape_that_autograd_cannot_sum_is_wrong(recorded, replay):
    calls = [call(floats(3, 5, 7), floats(3, 5, 6), floats(6, 7), [True, False], kernel=returning(floats(5, 6), None))]
    assert [each["cause"] for each in replay(recorded("aten.matmul_backward.default", calls))["culprits"]] == ["shape"]


@pytest.mark.parametrize(
    ("packet", "change", "reason"),
    [
        ("npu_dynamic_quant", {"dst_type": 290}, "dst_type hifloat8"),
        ("npu_dynamic_quant", {"quant_mode": "perchannel"}, "quant_mode 'perchannel'"),
        ("npu_dynamic_mx_quant", {"scale_alg": 2}, "scale_alg 2"),
        ("npu_quant_matmul", {"x2_dtype": 296}, "4-bit"),
        ("npu_quant_matmul", {"y_scale": torch.ones(24)}, "the argument y_scale"),
        ("npu_grouped_matmul", {"act_type": 3}, "act_type 3"),
        ("npu_grouped_matmul", {"offset": [torch.ones(4, 16)]}, "the argument offset"),
        ("npu_grouped_matmul", {"group_list": torch.tensor([9, 9, 9, 9])}, "beyond x"),
        ("npu_grouped_matmul", {"group_list": torch.tensor([0, 0, 0, 0])}, "no element of its result is defined"),
        ("npu_fusion_attention", {"keep_prob": 0.9}, "dropout"),
        ("npu_fusion_attention", {"sink": torch.ones(4)}, "the argument sink"),
        ("npu_fusion_attention_grad", {"softmax_max": None}, "no softmax_max"),
        ("npu_fusion_attention_grad", {"sparse_mode": 7}, "sparse_mode 7"),
        ("npu_fused_infer_attention_score", {"pse_shift": torch.ones(1, 4, 4, 16)}, "the argument pse_shift"),
        ("npu_fused_infer_attention_score", {"block_table": TABLE + 9, "block_size": 16}, "a block outside"),
        ("npu_scatter_pa_kv_cache", {"seq_lens": torch.ones(6)}, "the argument seq_lens"),
    ],
)
def test_what_is_not_modelled_is_not_checked(packet, change, reason, recorded, replay):
    args, kwargs, kernel = made(name := f"npu.{packet}.default")[0]
    with installed(name, kernel) as op:
        results = op(*args, **kwargs)
    report = replay(recorded(name, [(args, kwargs | change, lambda **_: results)]))
    (entry,) = report["unchecked"]
    assert report["verdict"] == "inconclusive" and entry["cause"] == "not_covered" and reason in entry["detail"]


@pytest.mark.parametrize("task", ["tensor", "check"])
def test_a_repro_script_ignores_what_is_not_defined(task, recorded, replay, tmp_path, monkeypatch):
    name = "npu.npu_grouped_matmul.default"
    (script,) = replay(recorded(name, made(name)[1:2], spoiled, task), "--repro", tmp_path / "repro")["repro"]
    monkeypatch.setattr(sys, "argv", [script])
    monkeypatch.setattr(sys, "path", list(sys.path))
    for kernel, code in (spoiled(KERNELS[name]), 1), (KERNELS[name], 0):
        with installed(name, kernel):
            assert runpy.run_path(script)["main"]() == code
