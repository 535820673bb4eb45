"""A port against its original, with no map: other names, fused modules, flattened tokens and residuals."""

import json

import pytest
import torch
from torch import nn

import npu_probe
from tests.cases import ports
from tests.cases.ports import HEAD, HIDDEN, WIDE
from tests.report.support import invoke

DTYPES = pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16], ids=str)
BLOCK, LAYER = "decoder.blocks.1", "model.layers.1"


@pytest.fixture
def both_orders(record):
    """The results with the port as the target, and with the original."""

    def compare(models, job=ports.forward, task="tensor", level="L0", **flags):
        dumps = [record(model, lambda model=model: job(model), task=task, level=level) for model in models]
        return npu_probe.compare(*dumps, **flags), npu_probe.compare(*dumps[::-1], **flags)

    return compare


def assert_pass(results):
    for result in results:
        assert result.passed, str(result)


def first(results):
    assert all(result.culprits for result in results), "\n".join(map(str, results))
    return [result.culprits[0].module for result in results]


def reorder(linear, sizes, order):
    parts = linear.weight.data.split(sizes)
    linear.weight.data = torch.cat([parts[number] for number in order])


def exchange(a, b):
    for mine, theirs in zip(a.parameters(), b.parameters(), strict=True):
        mine.data, theirs.data = theirs.data, mine.data


QKV = [HIDDEN, HIDDEN // 2, HIDDEN // 2]
# Each acts on the port's second block, and has the culprit's name in the port and in the original, and its cause.
BUGS = {
    "rope": (lambda b: setattr(b[1].attn.rotary, "pairs_neighbours", True), "attn", "self_attn", None),
    "residual": (lambda b: setattr(b[1].ln2, "keeps_old_residual", True), "ln2", "post_attention_layernorm", None),
    "gate_up": (lambda b: reorder(b[1].ffn.gate_up_proj, WIDE, (1, 0)), "ffn.gate_up_proj", "mlp.gate_proj", "order"),
    "kv_order": (lambda b: reorder(b[1].attn.qkv_proj, QKV, (0, 2, 1)), "attn.qkv_proj", "self_attn.k_proj", "order"),
}
LOADING = {
    "k_twice": (lambda b: reorder(b[1].attn.qkv_proj, QKV, (0, 1, 1)), "attn.qkv_proj", "self_attn.v_proj", "weight"),
    "part_unloaded": (
        lambda b: b[1].attn.qkv_proj.weight.data[64:96].zero_(),
        "attn.qkv_proj",
        "self_attn.k_proj",
        "weight",
    ),
    "fused_unloaded": (
        lambda b: b[1].ffn.gate_up_proj.reset_parameters(),
        "ffn.gate_up_proj",
        "mlp.gate_proj",
        "weight",
    ),
    "unloaded": (lambda b: b[1].attn.o_proj.reset_parameters(), "attn.o_proj", "self_attn.o_proj", "weight"),
    "norm_unloaded": (lambda b: b[1].ln2.weight.data.fill_(1), "ln2", "post_attention_layernorm", "weight"),
    "transposed": (lambda b: transpose(b[1].attn.o_proj), "attn.o_proj", "self_attn.o_proj", None),
    "two_swapped": (lambda b: exchange(b[1].ffn, b[2].ffn), "ffn.gate_up_proj", "mlp.gate_proj", "weight"),
    "layers_swapped": (lambda b: exchange(b[1], b[2]), "ln1", "input_layernorm", "weight"),
    "norms_swapped": (lambda b: exchange(b[1].ln1, b[1].ln2), "ln1", "input_layernorm", "order"),
}


def transpose(linear):
    linear.weight.data = linear.weight.data.T.contiguous()


def with_bug(bug, *dtypes):
    models = ports.models("serving", *dtypes)
    plant, mine, theirs, cause = (BUGS | LOADING)[bug]
    plant(models.port.decoder.blocks)
    return models, [f"{BLOCK}.{mine}", f"{LAYER}.{theirs}"], cause


@DTYPES
def test_a_serving_port_passes_and_its_parts_are_compared(both_orders, dtype):
    results = both_orders(ports.models("serving", dtype), level="mix")
    assert_pass(results)
    assert results[0].map[f"{BLOCK}.attn.qkv_proj"] == [f"{LAYER}.self_attn.{name}_proj" for name in "qkv"]
    assert results[1].map[f"{LAYER}.mlp.gate_proj, {LAYER}.mlp.up_proj"] == f"{BLOCK}.ffn.gate_up_proj"
    assert results[0].map[BLOCK] == LAYER and "blocks.*.attn.core" in str(results[0])


@DTYPES
@pytest.mark.parametrize("bug", BUGS)
def test_a_serving_port_s_bug_is_placed(both_orders, bug, dtype):
    models, places, cause = with_bug(bug, dtype)
    results = both_orders(models, level="mix")
    assert first(results) == places
    assert cause in (None, results[0].culprits[0].cause)
    assert bug != "kv_order" or "holds q_proj, v_proj, k_proj" in results[0].culprits[0].detail


@pytest.mark.parametrize("bug", LOADING)
def test_a_wrongly_loaded_weight_is_the_culprit(both_orders, bug):
    models, places, cause = with_bug(bug, torch.bfloat16, torch.float32)
    results = both_orders(models)
    assert first(results) == places
    assert cause in (None, results[0].culprits[0].cause)


@pytest.mark.parametrize("bug", ["kv_order", "residual", "part_unloaded", "unloaded", "layers_swapped"])
def test_statistics_place_a_bug_in_its_module_or_the_one_around(both_orders, bug):
    models, places, _ = with_bug(bug, torch.bfloat16, torch.float32)
    for found, place in zip(first(both_orders(models, task="statistics")), places, strict=True):
        assert found.startswith(place.rpartition(".")[0]) and (bug == "kv_order" or found != place.rpartition(".")[0])


def sgd(model):
    ports.train(model, 2, torch.optim.SGD)


@pytest.mark.parametrize("name", ports.PORTS)
@pytest.mark.slow
def test_healthy_ports_pass_in_training(both_orders, name):
    assert_pass(both_orders(ports.models(name), sgd, level="mix" if name in ("gpt2", "attention") else "L0"))


@pytest.mark.parametrize("name", ports.PORTS)
def test_healthy_ports_pass_across_dtypes(both_orders, name):
    assert_pass(both_orders(ports.models(name, torch.bfloat16, torch.float32), ports.backward))


@pytest.mark.parametrize("name", ports.PORTS)
def test_statistics_pass_a_forward_pass_and_say_what_they_left(both_orders, name):
    results = both_orders(ports.models(name), task="statistics")
    assert_pass(results)
    assert all("--task tensor" in str(result) or "had no partner" in str(result) for result in results)


@pytest.mark.parametrize("name", ["serving", "gpt2", "experts"])
def test_statistics_do_not_pass_the_gradient_of_a_fused_weight(both_orders, name):
    for result in both_orders(ports.models(name), ports.backward, task="statistics"):
        assert result.verdict == "inconclusive" and "could not be compared" in result.gaps[0]


def test_another_order_is_fine_if_the_module_around_agrees(both_orders):
    models = ports.models("serving")
    for block in models.port.decoder.blocks:
        reorder(block.attn.qkv_proj, QKV, (2, 0, 1))
        block.attn.order = "vqk"
    assert_pass(both_orders(models, ports.backward))
    models.port.decoder.blocks[1].attn.rotary.pairs_neighbours = True
    assert first(both_orders(models)) == [f"{BLOCK}.attn", f"{LAYER}.self_attn"]  # the order passed in the first layer


def test_rows_that_are_permuted_for_another_rotary_convention(both_orders):
    models = ports.models("serving")
    for block in models.port.decoder.blocks:
        rotated = block.attn.qkv_proj.weight.data[: QKV[0] + QKV[1]]
        rotated.copy_(rotated.view(-1, 2, HEAD // 2, HIDDEN).transpose(1, 2).reshape(rotated.shape))
    assert first(both_orders(models)) == ["decoder.blocks.0.attn.qkv_proj", "model.layers.0.self_attn.q_proj"]
    for block in models.port.decoder.blocks:
        block.attn.rotary.pairs_neighbours = True
    assert_pass(both_orders(models, ports.backward))


def test_a_square_conv1d_that_was_not_transposed(both_orders):
    models = ports.models("gpt2")
    transpose(models.port.transformer.h[1].attn.c_proj)
    assert first(both_orders(models)) == ["transformer.h.1.attn.c_proj"] * 2


def test_two_experts_that_were_swapped(both_orders):
    models = ports.models("experts")
    exchange(*models.port.model.layers[1].mlp.experts[1:3])
    assert first(both_orders(models)) == [f"{LAYER}.mlp.experts.1.w1", f"{LAYER}.mlp.experts"]


def test_a_wrong_bias_in_a_fused_module(both_orders):
    models = ports.models("attention")
    models.port[2].attention.value.bias.data.zero_()
    assert first(both_orders(models)) == ["2.attention.value", "encoder.layers.1.self_attn"]


class ScaledEmbedding(nn.Embedding):
    def forward(self, ids):
        return super().forward(ids) * 8


def test_an_edge_that_differs_by_convention_is_noted_unless_it_has_an_effect(both_orders):
    models = ports.models("serving")
    models.port.decoder.embed.__class__ = ScaledEmbedding
    assert first(both_orders(models)) == ["decoder.embed", "model.embed_tokens"]
    models.port.decoder.blocks[0].register_forward_pre_hook(lambda _, args: (args[0], args[1] / 8, args[2]))
    results = both_orders(models, ports.backward)
    assert_pass(results)
    assert "`output` of decoder.embed" in str(results[0])


def test_the_same_model_on_flattened_tokens(record):
    model, x = nn.Sequential(nn.Linear(8, 8), nn.Tanh(), nn.Linear(8, 4)), torch.randn(2, 3, 8)
    full, flat, turned = (
        record(model, lambda y=y: model(y)) for y in (x, x.flatten(0, 1), x.transpose(0, 1).flatten(0, 1))
    )
    assert npu_probe.compare(flat, full).passed and npu_probe.compare(full, flat).passed
    assert npu_probe.compare(turned, full).verdict == "diverged"


def test_a_port_must_give_its_tokens_in_the_order_in_which_it_got_them(both_orders):
    models = ports.models("serving")
    models.port.register_forward_hook(
        lambda _, given, result: result.unflatten(0, (2, -1)).transpose(0, 1).flatten(0, 1)
    )
    assert first(both_orders(models)) == ["", ""]


@pytest.mark.parametrize("suffix", ["yaml", "json", "toml"])
def test_the_written_map_gives_the_same_answer(record, tmp_path, suffix):
    models, places, _ = with_bug("kv_order", torch.float32)
    dumps = [
        record(model, lambda model=model: ports.forward(model), task="tensor", level="L0").path for model in models
    ]
    for (target, reference), place in zip((dumps, dumps[::-1]), places, strict=True):
        file = tmp_path / f"map.{suffix}"
        inferred = json.loads(invoke("compare", target, reference, "--write-map", file, "--json").output)
        result = npu_probe.compare(target, reference, map=file)
        assert result.culprits[0].module == place and "matches nothing" not in str(result)
        assert result.map == inferred["map"] and "model.layers.*.input_layernorm" in file.read_text()


def test_a_map_overrides_what_the_weights_say(record):
    dumps = [record(m, lambda m=m: ports.forward(m), task="tensor", level="L0") for m in ports.models("serving")]
    listed = {"decoder.blocks.*.attn.qkv_proj": [f"model.layers.*.self_attn.{name}_proj" for name in "qvk"]}
    renamed = {f"{BLOCK}.ln1": f"{LAYER}.post_attention_layernorm", f"{BLOCK}.ln2": f"{LAYER}.input_layernorm"}
    assert npu_probe.compare(*dumps, map=listed).culprits[0].parameter == "decoder.blocks.0.attn.qkv_proj.weight"
    assert npu_probe.compare(*dumps, map=renamed).verdict == "diverged"


def test_tables_and_the_report_take_a_port(record, tmp_path):
    models, places, _ = with_bug("gate_up", torch.bfloat16)
    dumps = [record(model, lambda model=model: sgd(model), task="tensor").path for model in models]
    npu_probe.compare(*dumps, csv=tmp_path / "values.csv")
    assert f"{LAYER}.mlp.up_proj:Linear:forward" in (tmp_path / "values.csv").read_text()
    assert places[0] in invoke("report", *dumps, "-o", tmp_path / "report.html").output


def test_a_wrong_branch_of_a_large_residual_stream_is_no_convention(both_orders):
    models = ports.models("serving", torch.bfloat16, torch.float32)
    models.port.decoder.embed.weight.data *= 512
    models.original.model.embed_tokens.weight.data *= 512
    assert_pass(both_orders(models))
    for block in models.port.decoder.blocks:
        block.ffn.act_fn.forward = lambda x: x[..., :WIDE] * x[..., WIDE:]
    assert first(both_orders(models)) == ["decoder.blocks.0.ffn", "model.layers.0.mlp"]
