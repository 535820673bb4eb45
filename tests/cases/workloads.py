"""Tiny CPU workloads for testing that a probe does not change a run (written on torch 2.13).

WORKLOADS maps a name to a function returning (model, run). run() seeds itself and returns a
list of tensors: outputs, gradients, and last the RNG state. Build a fresh pair per run:

    _, run = WORKLOADS[name](); want = run()
    model, run = WORKLOADS[name]()
    with my_probe(model): got = run()
    assert first_difference(want, got) is None      # compare outside the probe

Names in SLOW invoke torch.compile (a C++ compiler is needed for the inductor ones).
"""

import copy
import dataclasses
import io
import pickle
import threading

import torch
import torch.nn.functional as F
from torch import nn
from torch.utils import checkpoint as ckpt

WORKLOADS = {}
SLOW = {"cond", "flex_attention", "compiled", "compiled_fullgraph"}


def first_difference(want, got):
    """None if the lists are bit-identical (NaNs and signed zeros included), else a description."""
    if len(want) != len(got):
        return f"{len(want)} tensors vs {len(got)}"
    for i, pair in enumerate(zip(want, got, strict=True)):
        a, b = (t.detach().resolve_conj().resolve_neg() for t in pair)
        if (a.dtype, a.shape) != (b.dtype, b.shape):
            return f"[{i}] {a.dtype}{list(a.shape)} vs {b.dtype}{list(b.shape)}"
        x, y = (torch.empty(t.shape, dtype=t.dtype).copy_(t).reshape(-1).view(torch.uint8) for t in (a, b))
        if not torch.equal(x, y):
            d = a.to(torch.complex128) - b.to(torch.complex128)
            return f"[{i}] max abs diff {d.abs().max().item():.2g}"
    return None


def case(name, build):
    """Register body(model) -> tensors; parameter gradients and the RNG state are appended."""

    def register(body):
        def make():
            if name in SLOW:
                torch._dynamo.reset()  # frames skipped under an earlier probe stay skipped
            torch.manual_seed(0)
            model = build()

            def run():
                torch.manual_seed(1)
                model.zero_grad(set_to_none=True)
                out = list(body(model))
                out += [p.grad for p in model.parameters() if p.grad is not None]
                return [t.detach() for t in out] + [torch.get_rng_state()]

            return model, run

        WORKLOADS[name] = make
        return body

    return register


class Fn(nn.Module):
    """A module whose forward is fn(self, *args)."""

    def __init__(self, fn, **members):
        super().__init__()
        self.fn = fn
        for k, v in members.items():
            setattr(self, k, v)

    def forward(self, *args):
        return self.fn(self, *args)


def mlp(inplace=False):
    return nn.Sequential(nn.Linear(16, 32), nn.ReLU(inplace), nn.Dropout(0.2), nn.Linear(32, 16))


def train(model, *shape, dtype=torch.float32):
    x = torch.randn(*(shape or (8, 16)), dtype=dtype, requires_grad=True)
    y = model(x)
    y.backward(torch.randn(y.shape, dtype=y.dtype))
    return [y, x.grad]


def trained(name, build, *shape, **kw):
    case(name, build)(lambda m: train(m, *shape, **kw))


def op(name, fn, *shape, **kw):
    trained(name, lambda: Fn(lambda s, x: fn(x)), *shape, **kw)


def under(context, *shape, **kw):
    def body(m):
        with context():
            return [m(torch.randn(*shape), **{k: v() for k, v in kw.items()})]

    return body


# --- plain models
trained("mlp_dropout", mlp)
trained("conv_bn", lambda: nn.Sequential(nn.Conv2d(3, 4, 3), nn.BatchNorm2d(4), nn.GELU()), 2, 3, 8, 8)
trained("lstm", lambda: Fn(lambda s, x: s.rnn(x)[0], rnn=nn.LSTM(16, 16)), 5, 2, 16)


# --- attention and its fast paths
def layer():
    return nn.TransformerEncoderLayer(32, 4, 64, batch_first=True)


def padding():
    return torch.arange(7)[None] >= torch.tensor([7, 4])[:, None]


case(
    "mha_fastpath",
    lambda: Fn(
        lambda s, x: s.a(x, x, x, need_weights=False)[0], a=nn.MultiheadAttention(32, 4, batch_first=True)
    ).eval(),
)(under(torch.no_grad, 2, 7, 32))
case("encoder_layer_fastpath", lambda: layer().eval())(under(torch.no_grad, 2, 7, 32))
case("encoder_layer_masked_fastpath", lambda: layer().eval())(
    under(torch.no_grad, 2, 7, 32, src_key_padding_mask=padding)
)
case("encoder_padded_fastpath", lambda: nn.TransformerEncoder(layer(), 2).eval())(
    under(torch.no_grad, 2, 7, 32, src_key_padding_mask=padding)
)
trained("encoder_layer_train", layer, 2, 7, 32)
op("sdpa_flash", lambda x: F.scaled_dot_product_attention(x, x, x, is_causal=True), 2, 2, 9, 8)
op("sdpa_math_dropout", lambda x: F.scaled_dot_product_attention(x, x, x, dropout_p=0.1), 2, 2, 9, 8)

# --- composite ops that ask whether a mode is active
trained("linear_3d", lambda: nn.Linear(512, 24), 3, 5, 512)
for _dt, _n in ((torch.float32, "fp32"), (torch.bfloat16, "bf16")):
    trained(
        f"linear_noncontig_{_n}",
        lambda dt=_dt: Fn(lambda s, x: s.fc(x.transpose(0, 1)), fc=nn.Linear(512, 24).to(dt)),
        3,
        5,
        512,
        dtype=_dt,
    )
trained("matmul_fold", lambda: Fn(lambda s, x: x.transpose(0, 1) @ s.w, w=nn.Parameter(torch.randn(64, 9))), 3, 5, 64)
trained("matmul_broadcast", lambda: Fn(lambda s, x: x @ s.w, w=nn.Parameter(torch.randn(1, 64, 9))), 6, 5, 64)
op("prod", lambda x: x.prod(1))
op("cumprod", lambda x: x.cumprod(1))
op("det", lambda x: torch.linalg.det(x), 3, 6, 6)
op("max_ties", lambda x: x.round().max() + x.median())
op("gather_index", lambda x: x.gather(1, torch.randint(16, (8, 40))).sum() + x[torch.randint(8, (20,))])
for _n in ("svdvals", "eigvalsh"):
    case(f"{_n}_no_grad", lambda n=_n: Fn(lambda s, x: getattr(torch.linalg, n)(x)))(under(torch.no_grad, 32, 32))


@case("grad_accumulation", mlp)
def _(m):
    return train(m) + train(m) + train(m)


# --- grad modes and autocast
case("inference_mode", lambda: mlp().eval())(under(torch.inference_mode, 3, 8, 16))
case("inference_mode_linear_noncontig", lambda: Fn(lambda s, x: s.fc(x.transpose(0, 1)), fc=nn.Linear(512, 24)))(
    under(torch.inference_mode, 3, 5, 512)
)


@case("autocast", layer)
def _(m):
    with torch.autocast("cpu", torch.bfloat16):
        y = m(torch.randn(2, 7, 32))
    y.backward(torch.randn_like(y))
    return [y]


@case("double_backward", lambda: nn.Sequential(nn.Linear(16, 8), nn.Tanh(), nn.Linear(8, 1)))
def _(m):
    x = torch.randn(8, 16, requires_grad=True)
    (g,) = torch.autograd.grad(m(x).sum(), x, create_graph=True)
    g.square().sum().backward()
    return [g, x.grad]


# --- views, in-place ops, optimizers
op("conj_neg_views", lambda x: (x.conj() @ x.mH).real + x.conj().imag, 8, 8, dtype=torch.complex64)
op("fft_hermitian", lambda x: torch.fft.hfft(x), 4, 9, dtype=torch.complex64)
op("complex_pinv", lambda x: torch.linalg.pinv(x), 5, 4, dtype=torch.complex64)
case("hfft_inference_mode", lambda: Fn(lambda s, x: torch.fft.hfft2(x)))(under(torch.inference_mode, 4, 9))
trained("inplace_relu", lambda: mlp(True))
trained("inplace_relu_on_view", lambda: mlp(True), 2, 4, 16)  # a 3-D Linear returns a view
trained("inplace_residual", lambda: Fn(lambda s, x: s.fc(x).add_(x), fc=nn.Linear(16, 16)))


@case("out_argument", lambda: Fn(lambda s, x, o: torch.mm(x, x.T, out=o)))
def _(m):
    o = torch.empty(0)
    return [m(torch.randn(4, 4), o), o]


@case("version_counter", lambda: Fn(lambda s, x: torch._foreach_add_([x], 1.0) and None))
def _(m):
    x = torch.zeros(3)
    m(x)
    return [x, torch.tensor(x._version)]


for _n in ("foreach", "fused"):

    @case(f"adamw_{_n}", mlp)
    def _(m, kind=_n):
        opt = torch.optim.AdamW(m.parameters(), **{kind: True})
        for _ in range(2):
            opt.zero_grad()
            train(m)
            nn.utils.clip_grad_norm_(m.parameters(), 1.0, foreach=True)
            opt.step()
        return m.parameters()


# --- module outputs and the order in which gradients are summed
@dataclasses.dataclass
class Out:
    y: torch.Tensor


trained(
    "dataclass_output", lambda: Fn(lambda s, x: s.inner(x).y, inner=Fn(lambda s, x: Out(s.fc(x)), fc=nn.Linear(16, 4)))
)


def _branches(s, x):
    return s.a(x) + s.b(x) + s.c(x)


trained(
    "fan_out",
    lambda: Fn(
        lambda s, x: s.f(x) * x + s.g(x) + x.sin(),
        **{k: Fn(_branches, **{n: nn.Linear(16, 16) for n in "abc"}) for k in "fg"},
    ),
)
trained("shared_module", lambda: Fn(lambda s, x: s.fc(s.fc(s.fc(x))), fc=nn.Linear(16, 16)))


def _llama():
    from transformers import LlamaConfig, LlamaForCausalLM

    return LlamaForCausalLM(
        LlamaConfig(
            vocab_size=64,
            hidden_size=32,
            intermediate_size=64,
            num_hidden_layers=2,
            num_attention_heads=4,
            num_key_value_heads=2,
        )
    )


@case("hf_llama", _llama)
def _(m):
    ids = torch.randint(64, (2, 9))
    out = m(input_ids=ids, labels=ids)
    out.loss.backward()
    return [out.loss, out.logits]


# --- activation checkpointing
def _selective():
    return ckpt.create_selective_checkpoint_contexts([torch.ops.aten.addmm.default, torch.ops.aten.sum.default])


for _n, _kw in {
    "reentrant": {"use_reentrant": True},
    "nonreentrant": {"use_reentrant": False},
    "selective": {"use_reentrant": False, "context_fn": _selective},
}.items():
    trained(f"checkpoint_{_n}", lambda kw=_kw: Fn(lambda s, x: ckpt.checkpoint(s.net, x, **kw), net=mlp()))


# --- transforms and higher-order ops
def smooth():
    return nn.Sequential(nn.Linear(16, 8), nn.Tanh(), nn.Linear(8, 4))


@case("vmap_grad", smooth)
def _(m):
    params = {k: v.detach() for k, v in m.named_parameters()}
    grad = torch.func.grad(lambda p, x: torch.func.functional_call(m, p, (x,)).sum())
    return torch.func.vmap(grad, (None, 0))(params, torch.randn(5, 16)).values()


case("jvp", smooth)(lambda m: torch.func.jvp(m, (torch.randn(5, 16),), (torch.randn(5, 16),)))
op("cond", lambda x: torch.cond(x.sum() > 0, lambda t: t.sin(), lambda t: t.cos(), (x,)))


def _flex(s, x):
    from torch.nn.attention.flex_attention import flex_attention

    return flex_attention(x, x, x, score_mod=lambda score, b, h, q, k: score + (q - k))


case("flex_attention", lambda: Fn(_flex))(under(torch.no_grad, 1, 2, 16, 16))

for _n, _full in (("compiled", False), ("compiled_fullgraph", True)):

    @case(_n, lambda: nn.Sequential(nn.Linear(16, 32), nn.LayerNorm(32), nn.GELU(), nn.Dropout(0.2), nn.Linear(32, 4)))
    def _(m, full=_full):
        return train(torch.compile(m, fullgraph=full))


# --- unusual tensors
@case("sparse_grad", lambda: nn.Embedding(10, 4, sparse=True))
def _(m):
    y = m(torch.randint(10, (20,)))
    y.backward(torch.randn_like(y))
    g, m.weight.grad = m.weight.grad, None
    return [y, g.to_dense()]


case("sparse_csr", lambda: Fn(lambda s, a, x: a @ x))(
    lambda m: [m(torch.randn(6, 6).relu().to_sparse_csr(), torch.randn(6, 3))]
)
for _n, _layout in (("nested_strided", torch.strided), ("nested_jagged", torch.jagged)):

    @case(_n, lambda: nn.Linear(16, 4))
    def _(m, layout=_layout):
        with torch.no_grad():
            return m(torch.nested.nested_tensor([torch.randn(2, 16), torch.randn(5, 16)], layout=layout)).unbind()


case("quantized", nn.ReLU)(lambda m: [m(torch.quantize_per_tensor(torch.randn(8), 0.1, 3, torch.quint8)).int_repr()])
case("meta", nn.ReLU)(lambda m: [torch.tensor(m(torch.empty(2, 3, device="meta")).shape)])


@case("fake", nn.ReLU)
def _(m):
    from torch._subclasses.fake_tensor import FakeTensorMode

    with FakeTensorMode():
        shape = m(torch.empty(2, 3)).shape
    return [torch.tensor(shape)]


@case("odd_dtypes", lambda: Fn(lambda s, x: x.clone()))
def _(m):
    dtypes = (torch.bool, torch.uint16, torch.uint64, torch.float8_e4m3fn, torch.float8_e5m2, torch.complex128)
    return [m(torch.rand(8).mul(9).to(d)) for d in dtypes]


trained("zero_size", mlp, 0, 16)
op("torch_empty", lambda x: torch.empty(8, 16).copy_(x))


# --- threads, copies, worker processes
@case("thread", mlp)
def _(m):
    out = []
    t = threading.Thread(target=lambda: out.extend(train(m)))
    t.start()
    t.join()
    return out


case("deepcopy", mlp)(lambda m: train(m) + train(copy.deepcopy(m)))
case("pickle", mlp)(lambda m: train(m) + train(pickle.loads(pickle.dumps(m))))


@case("state_dict_save", mlp)
def _(m):
    f = io.BytesIO()
    torch.save(m.state_dict(), f)
    f.seek(0)
    return torch.load(f).values()


@case("dataloader_fork", mlp)
def _(m):
    loader = torch.utils.data.DataLoader(
        torch.randn(8, 16), batch_size=4, shuffle=True, num_workers=1, multiprocessing_context="fork", timeout=30
    )
    return [m(x) for x in loader]
