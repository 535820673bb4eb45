"""The small-model pairs that benchmarks/accuracy.py scores. test_planted.py has the planted ones."""

from dataclasses import replace

import pytest

import npu_probe
from tests.cases.field import FIELD
from tests.cases.jobs import SMALL_JOBS
from tests.cases.pairs import GROWN

PAIRS = {name: pair for name, pair in GROWN.items() if pair.job in SMALL_JOBS}
# The two kinds of attention fill padded rows differently, and statistics cannot leave those rows out.
LEFT_PADDED = PAIRS.pop("llama_left_padded_sdpa")


@pytest.fixture(scope="module")
def references():
    return {}


@pytest.mark.filterwarnings("ignore::FutureWarning")
@pytest.mark.parametrize("name", PAIRS)
@pytest.mark.parametrize("level", ["mix", "L0"])
@pytest.mark.slow
def test_pair(name, level, tmp_path, references):
    pair = PAIRS[name]
    if (pair.job, level) not in references:
        references[pair.job, level] = pair.reference.record(tmp_path / "reference", level=level)
    result = npu_probe.compare(pair.record(tmp_path / "target", level=level), references[pair.job, level])
    assert pair.is_answered(result), (result.culprits, result.gaps)
    if level == "mix":
        assert pair.is_answered_exactly(result), result.culprits
        assert pair.cause is None or result.culprits[0].cause == pair.cause


@pytest.mark.parametrize("name", ["llama_flipped_argmax_bf16", "bert_train_autocast"])
def test_pair_without_module_records(name, tmp_path):
    pair = PAIRS[name]
    reference = pair.reference.record(tmp_path / "reference", level="L1")
    assert pair.is_answered(npu_probe.compare(pair.record(tmp_path / "target", level="L1"), reference))


@pytest.mark.parametrize("level", ["mix", "L0"])
@pytest.mark.parametrize(("task", "verdict"), [("statistics", "inconclusive"), ("tensor", "rounding")])
def test_padded_rows_that_differ_pass_only_from_tensors(task, verdict, level, tmp_path):
    target = LEFT_PADDED.record(tmp_path / "target", level=level, task=task)
    result = npu_probe.compare(target, LEFT_PADDED.reference.record(tmp_path / "reference", level=level, task=task))
    assert result.verdict == verdict, (result.culprits, result.gaps)


@pytest.mark.parametrize("level", ["mix", "L0"])
def test_a_loss_that_reads_a_padded_row_is_no_pass(level, tmp_path):
    """The gradients of the two kinds of attention then differ by a quarter."""

    def dump(pair, side):
        pair = replace(pair, changes=(*pair.changes, label_the_first_token))
        return pair.record(tmp_path / side, level=level, task="tensor")

    def label_the_first_token(model):
        model.job.inputs["labels"][1, 5] = model.job.inputs["input_ids"][1, 5]

    result = npu_probe.compare(dump(LEFT_PADDED, "target"), dump(LEFT_PADDED.reference, "reference"))
    assert result.verdict in ("diverged", "inconclusive")


@pytest.mark.filterwarnings("ignore::FutureWarning")
@pytest.mark.parametrize("name", FIELD)
def test_pair_from_a_public_report(name, tmp_path):
    pair = FIELD[name]
    result = npu_probe.compare(pair.record(tmp_path / "target"), pair.reference.record(tmp_path / "reference"))
    assert pair.is_answered(result), (result.culprits, result.gaps)


@pytest.mark.pretrained
@pytest.mark.slow
def test_another_activation_is_found_where_large_values_hide_its_error(tmp_path):
    """T5's activations are so large that SiLU nearly equals ReLU on them."""
    pair = GROWN["t5_silu_for_relu_bf16"]
    result = npu_probe.compare(pair.record(tmp_path / "target"), pair.reference.record(tmp_path / "reference"))
    assert pair.is_answered(result), (result.verdict, result.culprits, result.gaps)
