"""Runs the Llama of vLLM's own wheel on the CPU, and records it and its original. Start it with the wheel on the path.

The wheel's kernels are built for CUDA. Its layers fall back on their own PyTorch code, but attention has none, so that
one module is a stand-in.
"""

import sys
from pathlib import Path

import torch
from torch import nn
from vllm import distributed
from vllm.config import CompilationConfig, DeviceConfig, ModelConfig, VllmConfig, set_current_vllm_config
from vllm.model_executor.layers.utils import dispatch_cpu_unquantized_gemm
from vllm.model_executor.models import llama
from vllm.platforms import current_platform
from vllm.utils.torch_utils import set_default_torch_dtype

import npu_probe
from tests.cases import ports


class Attention(ports.Core):
    def __init__(self, *args, **kwargs):
        super().__init__()


class Engine(nn.Module):
    """vLLM computes the logits in a second call, which its engine makes."""

    def __init__(self, model):
        super().__init__()
        self.llm = model

    def forward(self, ids):
        hidden = self.llm(ids.flatten(), torch.arange(ids.shape[1]).repeat(len(ids)))
        return self.llm.compute_logits(hidden).unflatten(0, ids.shape)


def loaded(config, weights):
    with set_default_torch_dtype(torch.bfloat16):
        model = llama.LlamaForCausalLM(vllm_config=config)
    model.load_weights(weights.items())
    for module in model.modules():
        if hasattr(module, "quant_method"):
            dispatch_cpu_unquantized_gemm(module, remove_weight=False)
    return Engine(model).eval()


def main(folder):
    original = ports.models("serving", torch.bfloat16).original
    original.config.architectures = ["LlamaForCausalLM"]
    original.config.save_pretrained(folder / "model")
    type(current_platform).check_and_update_config = lambda *_: None  # for the engine, which needs triton-cpu
    config = VllmConfig(
        model_config=ModelConfig(str(folder / "model"), dtype="bfloat16", skip_tokenizer_init=True, enforce_eager=True),
        device_config=DeviceConfig("cpu"),
        compilation_config=CompilationConfig(mode=0, custom_ops=["none"]),
    )
    llama.Attention, weights = Attention, original.state_dict()
    key, value = (f"model.layers.1.self_attn.{name}_proj.weight" for name in "kv")
    with set_current_vllm_config(config):
        distributed.init_distributed_environment(1, 0, f"file://{folder}/store", 0, "gloo")
        distributed.initialize_model_parallel()
        models = {
            "original": original,
            "healthy": loaded(config, weights),
            "kv_order": loaded(config, weights | {key: weights[value], value: weights[key]}),
            "eps": loaded(config, weights),
        }
        models["eps"].llm.model.layers[2].post_attention_layernorm.variance_epsilon = 0.5
        for name, model in models.items():
            with npu_probe.capture(model, folder / name, task="tensor"):
                ports.forward(model)


if __name__ == "__main__":
    main(Path(sys.argv[1]))
