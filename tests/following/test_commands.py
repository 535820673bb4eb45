"""Unedited scripts, recorded and followed by two commands."""

import subprocess
import sys
import textwrap

import pytest

import npu_probe
from tests.following.support import modules
from tests.support import environment

pytestmark = pytest.mark.slow

TRAINER = """
    import os, sys, peft, torch, transformers as hf

    hf.set_seed(0)
    sizes = {"vocab_size": 256, "hidden_size": 64, "intermediate_size": 96, "num_hidden_layers": 2}
    model = hf.LlamaForCausalLM(hf.LlamaConfig(**sizes, num_attention_heads=4, use_cache=False))
    lora = peft.LoraConfig(r=4, lora_dropout=0.1, target_modules=["q_proj", "v_proj"], init_lora_weights=False)
    model = peft.get_peft_model(model, lora)
    if "--fault" in sys.argv:
        model.base_model.model.model.layers[1].mlp.up_proj.register_forward_hook(lambda module, x, y: y * 1.02)
    data = [{"input_ids": ids, "labels": ids} for ids in torch.randint(256, (16, 12))]
    arguments = hf.TrainingArguments(
        "out", max_steps=3, per_device_train_batch_size=2, gradient_accumulation_steps=2, learning_rate=1e-2,
        gradient_checkpointing=True, use_cpu=True, bf16="--bf16" in sys.argv, save_strategy="no", report_to=[],
    )
    trainer = hf.Trainer(model, arguments, train_dataset=data)
    trainer.add_callback(type("Reseed", (hf.TrainerCallback,), {
        "on_step_begin": lambda *_, **__: torch.manual_seed(os.getpid()) and None  # as two devices never draw alike
    }))
    trainer.train()
"""
ON_A_DEVICE = """
    import sys, torch
    from torch import nn

    if device := sys.argv[1] == "npu":
        from tests import fake_npu
        fake_npu.install()
    torch.manual_seed(0)
    model = nn.Sequential(nn.Linear(16, 32), nn.Tanh(), nn.Dropout(0.2), nn.Linear(32, 32), nn.Linear(32, 4))
    x = torch.randn(32, 16)
    if device:
        model, x = model.to("npu", torch.bfloat16), x.to("npu", torch.bfloat16)
        model[3].register_forward_hook(lambda module, x, y: y * 1.016)
        torch.manual_seed(1)
    optimizer = torch.optim.SGD(model.parameters(), 0.1)
    for _ in range(3):
        model(x).float().square().mean().backward()
        optimizer.step()
        optimizer.zero_grad()
"""
DATA_PARALLEL = """
    import sys, torch, torch.distributed as dist
    from torch import nn

    dist.init_process_group("gloo")
    torch.manual_seed(0)
    dtype, rank = getattr(torch, sys.argv[1]), dist.get_rank()
    model = nn.Sequential(nn.Linear(16, 32), nn.Tanh(), nn.Linear(32, 32), nn.Linear(32, 4)).to(dtype)
    if dtype is torch.bfloat16 and rank == 1:
        model[2].register_forward_hook(lambda module, x, y: y * 1.016)
    model, x = nn.parallel.DistributedDataParallel(model), (torch.randn(32, 16) + rank).to(dtype)
    optimizer = torch.optim.SGD(model.parameters(), 0.1)
    for _ in range(2):
        model(x).float().square().mean().backward()
        optimizer.step()
        optimizer.zero_grad()
    dist.destroy_process_group()
"""


def record_and_follow(folder, source, leader, follower, level="L0", launcher=()):
    (folder / "train.py").write_text(textwrap.dedent(source))
    first = ["-o", "target", "--overwrite", "--task", "tensor", "--level", level], leader
    for options, arguments in (first, (["-o", "reference", "--overwrite", "--follow", "target"], follower)):
        script = [sys.executable, *launcher, "train.py", *arguments]
        command = [sys.executable, "-m", "npu_probe", "run", *options, "--", *script]
        done = subprocess.run(command, cwd=folder, env=environment(), capture_output=True, text=True, timeout=600)
        assert done.returncode == 0 and "npu_probe:" not in done.stderr, done.stdout + done.stderr
    return npu_probe.compare(folder / "target", folder / "reference")


def test_a_trainer_with_lora_and_checkpointing(tmp_path):
    healthy = record_and_follow(tmp_path, TRAINER, ["--bf16"], [])
    assert healthy.followed and healthy.verdict == "rounding", str(healthy)
    faulty = record_and_follow(tmp_path, TRAINER, ["--bf16", "--fault"], [], level="mix")
    assert modules(faulty) == ["base_model.model.model.layers.1.mlp.up_proj"] and not faulty.gaps, str(faulty)


@pytest.mark.parametrize("level", [pytest.param("L0", marks=pytest.mark.exhaustive), "mix"])
def test_a_target_on_the_stand_in_device(level, tmp_path):
    pytest.importorskip("tests.fake_npu")
    result = record_and_follow(tmp_path, ON_A_DEVICE, ["npu"], ["cpu"], level)
    assert modules(result) == ["3"] and not result.gaps, str(result)
    assert next(npu_probe.load(tmp_path / "target").records()).inputs[0].device.startswith("npu")


def test_ranks_follow_rank_by_rank(tmp_path):
    launcher = ["-m", "torch.distributed.run", "--standalone", "--nproc-per-node", "2"]
    result = record_and_follow(tmp_path, DATA_PARALLEL, ["bfloat16"], ["float32"], launcher=launcher)
    assert [(culprit.module, culprit.rank) for culprit in result.culprits] == [("2", 1)] and not result.gaps, str(
        result
    )
