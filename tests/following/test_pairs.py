"""Pairs that two free runs cannot settle: healthy ones pass, and a small fault is found behind a larger one."""

import pytest
import torch
import transformers as hf
from torch import nn

from tests.cases import jobs
from tests.following.support import BF16, ids, llama, modules, plant

pytestmark = pytest.mark.slow

LEVELS = ["L0", "mix"]
LEVELS_OF_LONG_RUNS = ["L0", pytest.param("mix", marks=pytest.mark.exhaustive)]
LARGE, SMALL = "model.layers.0.mlp.up_proj", "model.layers.3.self_attn.v_proj"


def check(follow, level, job, large=LARGE, small=SMALL):
    """`job(is_target, capture, faults)` calls `faults(model)`, and may pass it when the small one is to act."""
    healthy = follow(lambda is_target, capture: job(is_target, capture, lambda *_: None), level)
    assert healthy.passed, str(healthy)

    def run(is_target, capture):
        def faults(model, is_late=lambda: True):
            if is_target:
                plant(model, large, 0.3)
                plant(model, small, 0.02, is_late)

        job(is_target, capture, faults)

    faulty = follow(run, level)
    assert modules(faulty) == [large, small], str(faulty)
    assert faulty.culprits[1].error == pytest.approx(0.02, rel=0.1)
    return healthy, faulty


@pytest.mark.parametrize("level", LEVELS)
def test_dropout_with_other_seeds(level, follow):
    def job(is_target, capture, faults):
        torch.manual_seed(0)
        model = jobs.bert(jobs.backward, dropout=0.1).to(BF16 if is_target else torch.float32).train()
        faults(model)
        torch.manual_seed(1 + is_target)
        with capture(model):
            jobs.run(model)

    check(follow, level, job, "bert.encoder.layer.0.intermediate.dense", "bert.encoder.layer.1.output.dense")


@pytest.mark.parametrize(("level", "verdict"), [("mix", "rounding"), ("L0", "inconclusive")])
def test_dropout_in_a_modules_own_code_needs_its_operators(level, verdict, follow):
    def run(is_target, capture):
        model = llama(False, attention_dropout=0.2).to(BF16 if is_target else torch.float32).train()
        torch.manual_seed(1 + is_target)
        with capture(model):
            model(ids(), labels=ids()).loss.backward()

    result = follow(run, level)
    assert result.verdict == verdict, str(result)
    assert all("random numbers that could not be followed" in gap and "--level mix" in gap for gap in result.gaps)


@pytest.mark.parametrize("level", LEVELS)
def test_a_mask_that_drops_too_much_is_not_followed(level, follow):
    class Careless(nn.Dropout):
        def forward(self, x):
            return x * (torch.rand_like(x) > 0.5) / (1 - self.p)

    def run(is_target, capture):
        torch.manual_seed(0)
        model = nn.Sequential(nn.Linear(16, 64), (Careless if is_target else nn.Dropout)(0.1), nn.Linear(64, 4))
        with capture(model):
            model(torch.ones(16, 16))

    assert modules(follow(run, level)) == ["1"]


@pytest.mark.parametrize("level", LEVELS_OF_LONG_RUNS)
def test_generated_tokens_with_a_flip_and_left_padding(level, follow):
    mask = torch.ones(2, 8, dtype=torch.long)
    mask[1, :3] = 0

    def job(is_target, capture, faults):
        model, calls = llama(is_target, use_cache=True).eval(), []
        head = llama(False).lm_head.weight.data[:128].to(BF16)  # each token gets a rival that nearly ties with it
        model.lm_head.weight.data.copy_(torch.cat([head, head + 1e-3 * torch.randn(128, 64).to(BF16)]))
        model.register_forward_pre_hook(lambda *_: calls.append(1))
        faults(model, lambda: len(calls) > 28)
        with capture(model):
            prompt = ids(length=8) * mask
            model.generate(prompt, attention_mask=mask, max_new_tokens=32, min_new_tokens=32, do_sample=False)

    healthy, _ = check(follow, level, job)
    assert any("otherwise" in note and "by a margin of" in note for note in healthy.notes), str(healthy)


@pytest.mark.parametrize("level", LEVELS)
@pytest.mark.parametrize("use_cache", [True, False])
def test_sampled_tokens_are_forced(level, use_cache, follow):
    def run(is_target, capture):
        model = llama(is_target, layers=2, use_cache=use_cache).eval()
        torch.manual_seed(1 + is_target)
        with capture(model):
            model.generate(ids(length=4), max_new_tokens=6, min_new_tokens=6, do_sample=True, use_cache=use_cache)

    result = follow(run, level)
    assert result.passed and any("`input_ids`" in note or "random numbers" in note for note in result.notes), str(
        result
    )


def test_another_prompt_and_a_wrong_greedy_choice_are_findings(follow):
    def run(prompt, choose):
        def run(is_target, capture):
            model = llama(is_target, layers=1).eval()
            with capture(model), torch.no_grad():
                logits = model(ids(prompt * is_target)).logits[:, -1:]
                model(choose(logits, -1) if is_target else logits.argmax(-1))

        return run

    assert follow(run(0, torch.argmax)).passed
    assert [culprit.cause for culprit in follow(run(1, torch.argmax)).culprits] == ["input"]
    assert follow(run(0, torch.argmin)).verdict == "diverged"


@pytest.mark.parametrize("level", LEVELS)
def test_experts_whose_routing_flips(level, follow):
    def job(is_target, capture, faults):
        model = llama(is_target, kind=hf.MixtralForCausalLM, num_local_experts=8, experts_implementation="eager")
        faults(model)
        with capture(model):
            model(ids(length=96), labels=ids(length=96)).loss.backward()

    healthy, _ = check(follow, level, job, "model.layers.0.self_attn.o_proj")
    assert any("otherwise" in note and "mlp.gate" in note for note in healthy.notes), str(healthy)


@pytest.mark.parametrize("level", LEVELS_OF_LONG_RUNS)
def test_twenty_steps_of_adamw(level, follow):
    def job(is_target, capture, faults):
        model, steps = llama(is_target, layers=2), []
        optimizer = torch.optim.AdamW(model.parameters(), 3e-3)
        faults(model, lambda: len(steps) == 18)
        with capture(model) as probe:
            for step in range(20):
                model(ids(step), labels=ids(step)).loss.backward()
                nn.utils.clip_grad_norm_(model.parameters(), 1.0)
                optimizer.step()
                optimizer.zero_grad()
                probe.step()
                steps.append(step)

    healthy, faulty = check(follow, level, job, small="model.layers.1.self_attn.v_proj")
    assert [culprit.step for culprit in faulty.culprits] == [0, 18] and healthy.resolution.typical < 0.02


@pytest.mark.parametrize("level", LEVELS)
@pytest.mark.parametrize("reentrant", [False, True])
@pytest.mark.parametrize("sides", ["target", "reference", pytest.param("both", marks=pytest.mark.exhaustive)])
def test_checkpointing(level, reentrant, sides, follow):
    def job(is_target, capture, faults):
        model = llama(is_target).train()
        if sides != ("reference" if is_target else "target"):
            model.gradient_checkpointing_enable({"use_reentrant": reentrant})
        faults(model)
        with capture(model):
            model(ids(), labels=ids()).loss.backward()

    check(follow, level, job)


@pytest.mark.parametrize("level", LEVELS)
def test_a_loss_scale_in_one_run(level, follow):
    def job(is_target, capture, faults):
        model, scaler = llama(False), torch.amp.GradScaler("cpu", init_scale=1024.0, enabled=is_target)
        optimizer = torch.optim.AdamW(model.parameters(), 1e-3)
        faults(model)
        with capture(model) as probe:
            for step in range(2):
                with torch.autocast("cpu", torch.float16, enabled=is_target):
                    loss = model(ids(step), labels=ids(step)).loss
                scaler.scale(loss).backward()
                scaler.unscale_(optimizer)
                nn.utils.clip_grad_norm_(model.parameters(), 1.0)
                scaler.step(optimizer)
                scaler.update()
                optimizer.zero_grad()
                probe.step()

    check(follow, level, job)


def test_ten_bugs_are_ten_culprits_and_repeats_are_one_line(follow):
    kinds = ["mlp.up_proj", "mlp.down_proj", "self_attn.k_proj", "input_layernorm", "mlp", "self_attn.o_proj"]
    single = [f"model.layers.{number % 4}.{kind}" for number, kind in enumerate(kinds)]
    repeated = [f"model.layers.{number}.mlp.gate_proj" for number in range(4)]

    def run(is_target, capture):
        model = llama(is_target)
        for path in (single + repeated) * is_target:
            plant(model, path, 0.03)
        with capture(model):
            model(ids(), labels=ids()).loss.backward()

    result = follow(run)
    assert sorted(modules(result)) == sorted(single + repeated), str(result)
    assert str(result).count("model.layers.*.mlp.gate_proj in all 4 layers") == 1 and "more;" not in str(result)
