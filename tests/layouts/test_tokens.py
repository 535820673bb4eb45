"""Runs that decode, pad, pack or batch the same tokens differently."""

import json
import random

import pytest
import torch
import transformers as hf
from click.testing import CliRunner
from torch.optim.optimizer import register_optimizer_step_pre_hook

import npu_probe
from npu_probe.cli import main
from npu_probe.errors import ConfigError
from tests.cases import token_layouts as layouts
from tests.cases import token_sweep as sweep
from tests.cases.token_layouts import SEQUENCES, language_model, once, packed, padded
from tests.layouts.token_support import compare as compare
from tests.layouts.token_support import first, inside

pytestmark = pytest.mark.filterwarnings("ignore::FutureWarning")
TASKS = pytest.mark.parametrize("task", ["tensor", "tokens"])
DTYPES = pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16], ids=str)
OTHERS = [name for name in layouts.LAYOUTS if name != sweep.reference_for(name)]


@pytest.mark.parametrize("layout", OTHERS)
@pytest.mark.slow
def test_healthy_layouts_pass_and_gross_faults_are_placed(tmp_path, layout):
    rng = random.Random(layout)
    options = {"task": rng.choice(["tokens", "tensor"]), "level": rng.choice(["L0", "mix"])}
    reference = sweep.record(tmp_path / "reference", sweep.reference_for(layout), attention="eager", **options)
    options["in_steps"] = rng.random() < 0.5
    assert sweep.outcomes(sweep.record(tmp_path / "target", layout, torch.bfloat16, **options), reference)[0] == {
        "passed"
    }
    for fault in rng.sample(sweep.faults_for(layout), 2):
        site = rng.choice(sweep.SITES)
        if target := sweep.record_faulty(tmp_path / "target", layout, fault, site, torch.bfloat16, **options):
            outcomes, result = sweep.outcomes(target, reference, fault, site)
            assert outcomes == {"found"}, (fault, site, str(result))


@pytest.mark.parametrize("kind", ["gpt2", "qwen3", "mixtral"])
def test_other_architectures_pass(compare, kind):
    assert compare(language_model(torch.bfloat16, kind), layouts.decode).verdict == "rounding"


@TASKS
@DTYPES
def test_a_fault_late_in_decode_has_its_layer_and_position(compare, task, dtype):
    def unrotated(forward, *args, position_embeddings, position_ids, **kwargs):
        cos, sin = position_embeddings
        is_wrong = (position_ids == 11)[..., None]
        tables = cos.masked_fill(is_wrong, 1), sin.masked_fill(is_wrong, 0)
        return forward(*args, position_embeddings=tables, position_ids=position_ids, **kwargs)

    model = language_model(dtype)
    result = compare(model, layouts.decode, bug=inside(model.model.layers[1].self_attn, unrotated), task=task)
    assert first(result) == [("model.layers.1.self_attn", 0, 11)]
    assert "position 11 of sequence 0 is the first" in str(result)


@TASKS
def test_attention_across_packed_sequences_shows_in_the_second(compare, task):
    def leaking(forward, *args, attention_mask, **kwargs):
        return forward(*args, attention_mask=torch.ones(1, 1, 31, 31, dtype=torch.bool).tril(), **kwargs)

    model = language_model(torch.bfloat16)
    result = compare(model, once(packed(SEQUENCES)), bug=inside(model.model.layers[1].self_attn, leaking), task=task)
    assert first(result) == [("model.layers.1.self_attn", 1, 0)]


@TASKS
def test_a_sequence_alone_against_in_a_batch(compare, task):
    def over_the_batch(forward, x):
        return x * torch.rsqrt(x.pow(2).mean((0, 2), keepdim=True))

    model, ids = language_model(), torch.stack([each[:8] for each in SEQUENCES])
    runs = once({"input_ids": ids}), once({"input_ids": ids[1:2]})
    result = compare(model, *runs, task=task)
    assert result.passed and "Only the target has sequence 0, 2 in its batch" in str(result)
    result = compare(model, *runs, bug=inside(model.model.layers[1].input_layernorm, over_the_batch), task=task)
    assert first(result) == [("model.layers.1.input_layernorm", 1, 0)]


def test_one_wrong_token_among_a_thousand_is_found(compare):
    def spoiled(forward, x):
        return forward(x) * torch.where(torch.arange(x.shape[1]) == 777, 1.25, 1.0)[:, None].to(x.dtype)

    model, sequences = language_model(torch.bfloat16, num_hidden_layers=1), torch.randint(1, 256, (4, 250))
    bug = inside(model.model.layers[0].mlp.up_proj, spoiled)
    result = compare(model, once(packed(sequences)), once({"input_ids": sequences}), bug)
    assert first(result) == [("model.layers.0.mlp.up_proj", 3, 27)]
    assert result.culprits[0].error > 0.25 / 1000**0.5


def test_runs_with_one_layout_keep_their_operators_and_gain_the_position(compare):
    def spoiled(forward, x):
        return forward(x).index_fill(1, torch.tensor(5), torch.nan)

    model = language_model()
    result = compare(model, layouts.INFERENCE["right"], bug=inside(model.model.layers[0].mlp, spoiled), level="mix")
    assert first(result) == [("model.layers.0.mlp", 0, 5)] and "index_fill" in result.culprits[0].op


def test_row_sketches_leave_out_the_padding_of_runs_with_one_layout(tmp_path):
    for task, verdict in (("statistics", "inconclusive"), ("tokens", "rounding")):
        runs = [sweep.record(tmp_path / each, "left", attention=each, task=task) for each in ("sdpa", "eager")]
        assert npu_probe.compare(*runs).verdict == verdict


@TASKS
def test_log_probabilities_are_those_of_the_logits(compare, tmp_path, task):
    model = language_model(torch.bfloat16)
    result = compare(model, layouts.decode, task=task)
    expected = model(SEQUENCES[1][None]).logits[0].float().log_softmax(1)[torch.arange(7), SEQUENCES[1][1:]]
    scores = [each for each in result.logprobs.tokens if each.sequence == 1]
    assert [(each.position, each.token) for each in scores] == list(enumerate(SEQUENCES[1].tolist()))[1:]
    assert [each.reference for each in scores] == pytest.approx(expected.tolist(), abs=0.05)
    differences = [abs(each.target - each.reference) for each in result.logprobs.tokens]
    assert (result.logprobs.max, result.logprobs.mean) == pytest.approx((max(differences), sum(differences) / 28))
    printed = CliRunner().invoke(main, ["compare", str(tmp_path / "target"), str(tmp_path / "reference"), "--json"])
    assert len(json.loads(printed.stdout)["logprobs"]["tokens"]) == 28


def test_one_run_may_have_tensors_and_the_other_sketches(tmp_path):
    runs = sweep.record(tmp_path / "a", "decode", task="tensor"), sweep.record(tmp_path / "b", "right", task="tokens")
    assert sweep.outcomes(*runs)[0] == {"passed"}


@pytest.mark.parametrize("missing", [1, 3])
def test_tokens_that_one_run_lacks_are_a_gap(compare, missing):
    result = compare(language_model(), lambda model: layouts.decode(model, sequences=[s[:-missing] for s in SEQUENCES]))
    assert result.verdict == "inconclusive" and "Only the reference has" in result.gaps[0]


def test_a_call_that_one_run_lacks_is_a_gap(compare):
    result = compare(language_model(), layouts.INFERENCE["alone"], once(padded(SEQUENCES[:2])))
    assert result.verdict == "inconclusive" and "Only the target has 10 tokens" in result.gaps[0]


def test_a_doubled_first_token_is_another_input(compare):
    sequences = [SEQUENCES[0], torch.cat([SEQUENCES[1][:1], SEQUENCES[1]]), SEQUENCES[2]]
    result = compare(language_model(), lambda model: layouts.decode(model, sequences=sequences))
    assert first(result) == [("", 1, 1)] and result.culprits[0].cause == "input"


def test_a_wrong_position_in_decode_is_another_input(compare):
    def run(model):
        batch = padded(SEQUENCES, "left")
        batch["position_ids"][:, -2:] += 1
        layouts.in_pieces(model, batch, range(9, 13))

    result = compare(language_model(), run, once(padded(SEQUENCES)))
    assert first(result) == [("", 1, 6)] and "position_ids" in result.culprits[0].detail


@pytest.mark.parametrize(("kind", "module"), [("llama", None), ("gpt2", "transformer")])
def test_positions_that_count_the_padding_matter_only_if_they_are_absolute(compare, kind, module):
    result = compare(language_model(kind=kind), once(layouts.without("position_ids", padded(SEQUENCES, "left"))))
    assert [each.module for each in result.culprits[:1]] == [module] * bool(module) and not result.gaps


@pytest.mark.parametrize("copies", [1, 9])
def test_statistics_cannot_tell_and_say_so(compare, copies):
    sequences = SEQUENCES * copies
    runs = (lambda model: layouts.decode(model, sequences=sequences)), once(padded(sequences))
    result = compare(language_model(), *runs, task="statistics")
    assert result.verdict == "inconclusive" and "--task tokens" in result.gaps[0]


def generation(side="left", **options):
    """`generate`, and one forward pass over all that it gave."""
    made = []

    def generate(model):
        prompts = layouts.without("position_ids", padded(SEQUENCES, side))
        made[:] = [model.generate(**prompts, max_new_tokens=6, do_sample=False, **options)]

    return generate, lambda model: model(**padded([row[row != 0] for row in made[0]]), use_cache=False)


@TASKS
@pytest.mark.parametrize(
    "options", [{}, {"cache_implementation": "static", "disable_compile": True}], ids=["dynamic", "static"]
)
def test_generate_against_one_forward_pass(compare, task, options):
    result = compare(language_model(torch.bfloat16), *generation(**options), task=task)
    assert result.passed and len(result.logprobs.tokens) == 18, result


def test_a_sequence_that_has_ended_is_padding(compare):
    model = language_model()
    end = model.generate(SEQUENCES[1][None], max_new_tokens=2, do_sample=False)[0, -1].item()
    assert compare(model, *generation(eos_token_id=end)).passed


def test_generating_from_prompts_that_are_padded_on_the_right_does_not_pass(compare):
    assert not compare(language_model(), *generation("right")).passed


def test_two_generations_that_part_are_a_gap_with_the_margin(compare):
    def sample(seed, rows):
        def run(model):
            torch.manual_seed(seed)
            for batch in rows:
                model.generate(
                    **layouts.without("position_ids", padded(batch, "left")), max_new_tokens=3, do_sample=True
                )

        return run

    result = compare(language_model(), sample(0, [SEQUENCES]), sample(1, [[each] for each in SEQUENCES]))
    assert result.verdict == "inconclusive"
    assert "At position 13 of sequence 0" in result.gaps[0] and "by a margin of" in result.gaps[0]


@pytest.mark.skipif(not hasattr(hf, "ContinuousBatchingConfig"), reason="this transformers has no continuous batching")
def test_continuous_batching_against_generate(compare):
    def serve(model):
        generating = hf.GenerationConfig(max_new_tokens=6, do_sample=False, eos_token_id=-1, pad_token_id=0)
        engine = hf.ContinuousBatchingConfig(num_blocks=16, max_batch_tokens=12)
        model.generate_batch([each.tolist() for each in SEQUENCES], generating, engine)

    model = language_model()
    assert compare(model, serve, generation()[0]).passed
    bug = inside(model.model.layers[2].mlp, lambda forward, x: forward(x) * 1.001)
    assert first(compare(model, serve, generation()[0], bug)) == [("model.layers.2.mlp", 0, 0)]


def test_an_encoder_with_a_pooled_result(compare):
    torch.manual_seed(0)
    model = hf.BertForSequenceClassification(hf.BertConfig(**layouts.SIZES)).eval()
    runs = (
        (lambda m: [m(each[None]) for each in SEQUENCES]),
        (lambda m: m(**layouts.without("position_ids", padded(SEQUENCES)))),
    )
    assert compare(model, *runs).passed
    result = compare(model, *runs, inside(model.classifier, lambda forward, x: -forward(x)))
    assert [each.module for each in result.culprits] == ["classifier"]


@TASKS
def test_micro_batches_that_weigh_their_tokens_wrongly_do_not_pass(tmp_path, task):
    def record(name, run):
        model = language_model()
        with npu_probe.capture(model, tmp_path / name, task=task):
            run(model)
        return tmp_path / name

    whole = record("whole", layouts.TRAINING["batch"])
    result = npu_probe.compare(record("twice", layouts.training([SEQUENCES[:1], SEQUENCES[1:]], scale=2)), whole)
    assert result.verdict == "diverged" and result.culprits[0].error == pytest.approx(1, abs=1e-3)
    late = record("late", layouts.training([SEQUENCES[:1], SEQUENCES[1:]], scale=2, unscale=2))
    assert npu_probe.compare(late, whole).passed
    result = npu_probe.compare(record("dropped", layouts.training([SEQUENCES[:1], SEQUENCES[1:2]])), whole)
    assert result.verdict == "inconclusive" and any("gradients were not compared" in gap for gap in result.gaps)


def test_a_wrong_update_after_micro_batches_is_found(tmp_path):
    def halve(optimizer, *_):
        next(p for p in optimizer.param_groups[0]["params"] if p.dim() == 1).grad /= 2

    reference = sweep.record(tmp_path / "reference", "batch", task="tokens")
    with register_optimizer_step_pre_hook(halve):
        target = sweep.record(tmp_path / "target", "micro_batches", in_steps=True, task="tokens")
    assert npu_probe.compare(target, reference).culprits[0].parameter == "model.layers.0.input_layernorm.weight"


@pytest.mark.parametrize(("layout", "fault"), [("decode", "noise_1%"), ("micro_batches", "backward_noise_2%")])
@pytest.mark.parametrize("in_steps", [False, True])
@pytest.mark.slow
def test_one_pass_follows_another_layout_and_finds_a_small_fault(tmp_path, layout, fault, in_steps):
    site, options = "model.layers.1.self_attn.v_proj", {"task": "tensor", "level": "L0", "in_steps": in_steps}

    def outcomes(leader, *fault):
        follower = sweep.record(tmp_path / "follower", sweep.reference_for(layout), attention="eager", follow=leader)
        return sweep.outcomes(leader, follower, *fault)[0]

    assert outcomes(sweep.record(tmp_path / "leader", layout, torch.bfloat16, **options)) == {"passed"}
    leader = sweep.record_faulty(tmp_path / "leader", layout, fault, site, torch.bfloat16, **options)
    assert outcomes(leader, fault, site) == {"found"}


def test_a_decode_follows_one_pass(tmp_path):
    leader = sweep.record(tmp_path / "leader", "packed", torch.bfloat16, task="tensor", level="L0")
    follower = sweep.record(tmp_path / "follower", "decode", in_steps=True, follow=leader)
    outcomes, result = sweep.outcomes(leader, follower)
    assert outcomes == {"passed"} and result.followed and result.resolution.worst < 0.03


def test_the_task_does_not_change_the_run_and_needs_modules(tmp_path):
    model, ids = language_model(torch.bfloat16), SEQUENCES[0][None]

    def run():
        model.zero_grad()
        (result := model(ids, labels=ids)).loss.backward()
        return [result.logits, *(parameter.grad for parameter in model.parameters())]

    plain = run()
    with npu_probe.capture(model, tmp_path / "run", task="tokens"):
        assert all(map(torch.equal, run(), plain))
    with pytest.raises(ConfigError, match="edges of modules"):
        npu_probe.capture(model, tmp_path / "other", task="tokens", level="L1")


@pytest.mark.slow
@pytest.mark.pretrained
@pytest.mark.exhaustive
def test_a_pretrained_model_generates_what_one_forward_pass_computes(compare):
    model = hf.AutoModelForCausalLM.from_pretrained("HuggingFaceTB/SmolLM2-135M-Instruct", dtype=torch.bfloat16).eval()
    runs = generation(pad_token_id=0, eos_token_id=None)
    assert compare(model, *runs).passed
    bug = inside(model.model.layers[17].mlp.down_proj, lambda f, x: f(x) if x.shape[1] > 1 else f(x) * 0.7)
    assert first(compare(model, *runs, bug)) == [("model.layers.17.mlp.down_proj", 1, 8)]
