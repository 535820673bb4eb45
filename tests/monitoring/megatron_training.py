"""Trains Megatron-Core's own GPT with its own schedules. It knows nothing of npu_probe, so it is an unedited script."""

import functools
import re
import zlib
from datetime import timedelta

import torch
import torch.distributed as dist
from megatron.core import parallel_state
from megatron.core.distributed import DistributedDataParallel, DistributedDataParallelConfig, finalize_model_grads
from megatron.core.models.gpt import GPTModel
from megatron.core.models.gpt.gpt_layer_specs import get_gpt_layer_local_spec
from megatron.core.optimizer import OptimizerConfig, get_megatron_optimizer
from megatron.core.pipeline_parallel import get_forward_backward_func
from megatron.core.transformer import TransformerConfig
from megatron.core.transformer.module import Float16Module

from tests.monitoring import megatron_shims
from tests.monitoring.megatron_cases import CASES, FROZEN

VOCABULARY, LENGTH, BATCHES = 32, 8, 4  # micro-batches in a step, over all ranks
ADAM = {"lr": 1e-3, "eps": 1e-4, "weight_decay": 0.0}  # a smaller eps turns rounding noise into whole steps


def start():
    megatron_shims.install()
    dist.init_process_group("gloo", timeout=timedelta(seconds=120))


@functools.lru_cache(maxsize=1)  # making the groups takes longer than training
def arrange(tensor, pipeline, chunks, expert):
    parallel_state.destroy_model_parallel()
    parallel_state.initialize_model_parallel(tensor, pipeline, chunks, expert_model_parallel_size=expert)


def precision(setup):
    return {"bf16": setup.dtype == torch.bfloat16, "fp16": setup.dtype == torch.float16, "params_dtype": setup.dtype}


def bare_chunks(setup):
    arrange(setup.tensor, setup.pipeline, setup.chunks, setup.expert)
    config = TransformerConfig(
        num_layers=setup.layers,
        hidden_size=16,
        ffn_hidden_size=40,
        num_attention_heads=2,
        gated_linear_unit=True,
        activation_func=torch.nn.functional.silu,
        add_bias_linear=not setup.experts,
        hidden_dropout=0.0,
        attention_dropout=0.0,
        use_cpu_initialization=True,
        perform_initialization=setup.initialize,
        num_moe_experts=setup.experts,
        moe_token_dispatcher_type="allgather",
        tensor_model_parallel_size=setup.tensor,
        pipeline_model_parallel_size=setup.pipeline,
        virtual_pipeline_model_parallel_size=setup.chunks,
        expert_model_parallel_size=setup.expert,
        batch_p2p_comm=False,  # in a batch, two stages would mix up activations and gradients
        overlap_p2p_comm=bool(setup.chunks),
        pipeline_dtype=setup.dtype,
        finalize_model_grads_func=finalize_model_grads,
        **precision(setup),
    )
    chunks, count = [], setup.chunks or 1
    for index in range(count):
        stage, stages = (
            index * setup.pipeline + parallel_state.get_pipeline_model_parallel_rank(),
            count * setup.pipeline,
        )
        spec = get_gpt_layer_local_spec(num_experts=setup.experts)
        place = {"pre_process": stage == 0, "post_process": stage == stages - 1}
        place["vp_stage"] = index if setup.chunks else None
        chunk = GPTModel(config, spec, VOCABULARY, LENGTH, share_embeddings_and_output_weights=setup.tied, **place)
        chunk.whole_names = {}
        for name, parameter in chunk.named_parameters():
            whole = shifted(name, "layers", stage * setup.layers // stages)
            whole = shifted(whole, "local_experts", dist.get_rank() % setup.expert * (setup.experts or 0) // 2)
            chunk.whole_names[parameter] = whole
            is_copy = setup.tied and name == "output_layer.weight"
            fill(parameter, "embedding.word_embeddings.weight" if is_copy else whole, setup)
            parameter.requires_grad_(name != FROZEN)
        chunks.append(chunk)
    return chunks


def shifted(name, container, by):
    return re.sub(rf"(?<={container}\.)\d+", lambda index: str(int(index[0]) + by), name)


def fill(parameter, name, setup):
    """With this rank's slice of a tensor that depends on the name alone, so that all layouts train one model."""
    dim = None
    if re.search("word_embeddings|linear_qkv|linear_fc1|output_layer", name):
        dim = 0
    elif re.search("(linear_proj|linear_fc2).weight", name):
        dim = 1
    shape = [size * (setup.tensor if index == dim else 1) for index, size in enumerate(parameter.shape)]
    whole = torch.randn(shape, generator=torch.Generator().manual_seed(zlib.crc32(name.encode()))) * 0.2
    if dim is not None:
        blocks = whole.chunk(setup.tensor * (2 if "linear_fc1" in name else 1), dim)
        whole = torch.cat(blocks[dist.get_rank() % setup.tensor :: setup.tensor], dim)
    parameter.data.copy_(whole + ("layernorm.weight" in name))


def build(setup):
    """The chunks in their wrappers, the optimizer, and each trained parameter by its name in the undivided model."""
    bare = bare_chunks(setup)
    config = bare[0].config
    reduction = DistributedDataParallelConfig(
        grad_reduce_in_fp32=True,
        use_distributed_optimizer=setup.distributed,
        overlap_grad_reduce=setup.overlap,
        bucket_size=1000,
        check_for_nan_in_grad=setup.check,
    )
    chunks = [
        DistributedDataParallel(config, reduction, c if setup.dtype == torch.float32 else Float16Module(config, c))
        for c in bare
    ]
    options = OptimizerConfig(
        lr=ADAM["lr"],
        adam_eps=ADAM["eps"],
        weight_decay=ADAM["weight_decay"],
        clip_grad=setup.clip,
        use_distributed_optimizer=setup.distributed,
        initial_loss_scale=256.0,
        hysteresis=1,
        **precision(setup),
    )
    optimizer = get_megatron_optimizer(options, chunks)
    if not setup.chained:
        (optimizer,) = optimizer.chained_optimizers
    config.grad_scale_func = optimizer.scale_loss
    if setup.overlap:
        config.no_sync_func = [chunk.no_sync for chunk in chunks] if setup.chunks else chunks[0].no_sync
    return chunks, optimizer, {name: p for c in bare for p, name in c.whole_names.items() if p.requires_grad}


def batches(step):
    return torch.randint(VOCABULARY, (BATCHES, 2, LENGTH + 1), generator=torch.Generator().manual_seed(step))


def token_losses(model, tokens):
    positions = torch.arange(LENGTH).expand(len(tokens), -1)
    mask = torch.ones(1, 1, LENGTH, LENGTH, dtype=torch.bool).triu(1)
    return model(tokens[:, :-1], positions, mask, labels=tokens[:, 1:].contiguous())


def backward(chunks, optimizer, step):
    own = batches(step)[parallel_state.get_data_parallel_rank() :: parallel_state.get_data_parallel_world_size()]
    for chunk in chunks:
        chunk.zero_grad_buffer()
    optimizer.zero_grad()
    get_forward_backward_func()(
        forward_step_func=lambda data, model: (token_losses(model, next(data)), lambda losses: (losses.mean(), {})),
        data_iterator=[iter(own) for _ in chunks],
        model=chunks,
        num_microbatches=len(own),
        seq_length=LENGTH,
        micro_batch_size=2,
    )


def main():
    start()
    setup = CASES["chunks"]
    bystander = torch.nn.Linear(1, 1)  # noqa: F841  (it could be trained, but is not the optimizer's)
    chunks, optimizer, _ = build(setup)
    for step in range(setup.steps):
        backward(chunks, optimizer, step)
        optimizer.step()
    dist.destroy_process_group()


if __name__ == "__main__":
    main()
