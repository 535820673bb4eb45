"""Pairs of runs with a known answer, on a tiny Llama (needs transformers).

    case = CASES["eps_bf16"]
    for side in ("reference", "target"):
        model, run = case.prepare(side)
        with npu_probe.capture(model, tmp / side):
            run()
    result = npu_probe.compare(tmp / "target", tmp / "reference")

If `case.culprit` is None the two runs differ by rounding at most, and nothing may be blamed.
Otherwise the first culprit lies in that module (or a child of it), in `case.phase`.
"""

from collections.abc import Callable
from dataclasses import dataclass

import torch
from torch import nn
from transformers import LlamaConfig, LlamaForCausalLM

Change = Callable[[nn.Module], object]


@dataclass(frozen=True)
class Case:
    changes: tuple[Change, ...]
    culprit: str | None = None
    phase: str = "forward"

    def prepare(self, side: str) -> tuple[nn.Module, Callable[[], torch.Tensor]]:
        torch.manual_seed(0)
        model = LlamaForCausalLM(
            LlamaConfig(
                vocab_size=256,
                hidden_size=64,
                intermediate_size=128,
                num_hidden_layers=4,
                num_attention_heads=4,
                num_key_value_heads=2,
                use_cache=False,
                attn_implementation="eager",
            )
        )
        ids = torch.randint(256, (2, 32))
        if side == "target":
            for change in self.changes:
                change(model)

        def run() -> torch.Tensor:
            out = model(input_ids=ids, labels=ids)
            out.loss.backward()
            return out.logits

        return model, run


def after(path: str, fn: Callable[[torch.Tensor], torch.Tensor]) -> Change:
    """Apply `fn` to a module's result, inside its forward."""

    def change(model: nn.Module) -> None:
        module = model.get_submodule(path)
        forward = module.forward
        module.forward = lambda x: fn(forward(x))

    return change


def bf16(model):
    model.bfloat16()


def fp16(model):
    model.half()


def sdpa(model):
    model.set_attn_implementation("sdpa")


def checkpointed(model):
    model.gradient_checkpointing_enable({"use_reentrant": False})


def wrong_eps(model):
    model.model.layers[1].input_layernorm.variance_epsilon = 1e-4


def wrong_rope_base(model):
    model.model.rotary_emb.inv_freq.pow_(1.4)


def swapped_weights(model):
    mlp = model.model.layers[2].mlp
    mlp.gate_proj.weight, mlp.up_proj.weight = mlp.up_proj.weight, mlp.gate_proj.weight


@torch.library.custom_op("planted::copy", mutates_args=())
def copy_ignoring_strides(x: torch.Tensor) -> torch.Tensor:
    return x.as_strided((x.numel(),), (1,)).clone().view(x.shape)


copy_ignoring_strides.register_autograd(lambda ctx, grad: grad)


class HalvedGradient(torch.autograd.Function):
    @staticmethod
    def forward(ctx, x):
        return x.clone()

    @staticmethod
    def backward(ctx, grad):
        return grad * 0.5


ACT = "model.layers.2.mlp.act_fn"
extra_op = after("model.layers.0.input_layernorm", lambda y: y * 1.0)
strides_ignored = after(ACT, lambda y: copy_ignoring_strides(y.mT.contiguous().mT))

CASES = {
    "same": Case(()),
    "bf16": Case((bf16,)),
    "fp16": Case((fp16,)),
    "sdpa": Case((sdpa,)),
    "sdpa_bf16": Case((sdpa, bf16)),
    "extra_op": Case((extra_op,)),
    "checkpointed": Case((checkpointed,)),
    "eps": Case((wrong_eps,), "model.layers.1.input_layernorm"),
    "eps_bf16": Case((wrong_eps, bf16), "model.layers.1.input_layernorm"),
    "eps_after_extra_op": Case((extra_op, sdpa, wrong_eps), "model.layers.1.input_layernorm"),
    "rope_base_bf16": Case((wrong_rope_base, bf16), "model.rotary_emb"),
    "swapped_weights_bf16": Case((swapped_weights, bf16), "model.layers.2.mlp"),
    "strides_ignored": Case((strides_ignored,), ACT),
    "nan": Case((after(ACT, lambda y: y * torch.sqrt(y + 0.1)),), ACT),
    "fp16_overflow": Case((after(ACT, lambda y: y * 1e3 * 1e3 / 1e6), fp16), ACT),
    "halved_gradient_bf16": Case((after(ACT, HalvedGradient.apply), bf16), ACT, "backward"),
}
