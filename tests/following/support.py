"""Small models, and faults to plant in them."""

import functools

import torch
import transformers as hf

from tests.cases import jobs, mutants

BF16 = torch.bfloat16


def llama(is_target, layers=4, kind=hf.LlamaForCausalLM, **options):
    """In bfloat16 with fused attention, or in float32 with eager attention. Frequencies stay in float32."""
    torch.manual_seed(0)
    sizes = jobs.SMALL | {"num_hidden_layers": layers, "num_key_value_heads": 2, "initializer_range": 0.1}
    model = kind(kind.config_class(**sizes | {"use_cache": False, "pad_token_id": 0} | options))
    if is_target:
        model.set_attn_implementation("sdpa")
        for parameter in model.parameters():
            parameter.data = parameter.data.to(BF16)
    return model


def ids(step=0, length=16):
    return torch.randint(1, 256, (2, length), generator=torch.Generator().manual_seed(step))


def plant(model, path, size, when=lambda: True):
    """A kernel that the dispatcher cannot see adds this much error to the module's result."""
    module = model.get_submodule(path)
    forward = module.forward

    @functools.wraps(forward)
    def faulty(*args, **kwargs):
        result = forward(*args, **kwargs)
        first = result[0] if isinstance(result, tuple) else result
        if when():
            with torch._C._DisableTorchDispatch(), torch.no_grad():
                first.data.copy_(mutants.noise(size)(first.double()))
        return result

    module.forward = faulty


def modules(result):
    return [culprit.module for culprit in result.culprits]
