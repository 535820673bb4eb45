"""Token layouts in hand-written models and engines, which follow none of transformers' conventions."""

import pytest
import torch
from torch import nn
from torch.nn import functional
from torch.nn.utils.rnn import pad_sequence

from tests.layouts.token_support import compare as compare
from tests.layouts.token_support import first, inside

_generator = torch.Generator().manual_seed(3)
IDS = torch.randint(1, 100, (4, 10), generator=_generator)
RAGGED = [torch.randint(1, 100, (length,), generator=_generator) for length in (13, 8, 10)]
TASKS = pytest.mark.parametrize("task", ["tensor", "tokens"])


class Block(nn.Module):
    """It keeps its keys and values, and forgets them at position 0."""

    def __init__(self):
        super().__init__()
        self.qkv, self.mlp = nn.Linear(24, 72), nn.Sequential(nn.Linear(24, 40), nn.GELU(), nn.Linear(40, 24))

    def forward(self, x, start):
        q, k, v = self.qkv(x).chunk(3, -1)
        k, v = self.kept = [torch.cat(each, 1) for each in zip(self.kept, (k, v), strict=True)] if start else (k, v)
        x = x + functional.scaled_dot_product_attention(q, k, v, is_causal=not start)
        return x + self.mlp(x)


class Decoder(nn.Module):
    def __init__(self, outputs=100):
        super().__init__()
        torch.manual_seed(0)
        self.tokens, self.places = nn.Embedding(100, 24), nn.Embedding(32, 24)
        self.block, self.head = Block(), nn.Linear(24, outputs)

    def hidden(self, ids, start=0):
        return self.block(self.tokens(ids) + self.places(torch.arange(start, start + ids.shape[1])), start)

    def forward(self, ids, targets=None, start=0, keep=slice(None)):
        logits = self.head(self.hidden(ids, start)[:, keep])
        return logits if targets is None else (logits, functional.cross_entropy(logits.mT, targets))


def whole(model):
    model(IDS)


def decode(model):
    model(IDS[:, :6], keep=[-1])
    for position in range(6, 10):
        model(IDS[:, position : position + 1], start=position)


def scaled(module):
    return inside(module, lambda forward, *args: forward(*args) * 1.3)


@TASKS
@pytest.mark.parametrize("pick", [lambda x: x[:, [-1]].flip(0), lambda x: x[:, [-2]]], ids=["request", "token"])
def test_a_row_of_logits_counts_for_the_token_that_its_caller_expects(compare, task, pick):
    def wrongly(forward, ids, start=0, keep=None):
        return forward(ids, start=start) if start else model.head(pick(model.hidden(ids)))

    model = Decoder()
    assert compare(model, decode, whole, task=task).passed
    assert [each.module for each in compare(model, decode, whole, inside(model, wrongly), task=task).culprits] == [""]


def test_nan_in_logits_that_only_one_run_has_is_a_gap(compare):
    model = Decoder()
    bug = inside(model.head, lambda forward, x: forward(x).index_fill(1, torch.tensor(2), torch.nan))
    assert "Its results hold NaN or Inf" in compare(model, whole, decode, bug).gaps[0]


@TASKS
@pytest.mark.parametrize("shape", [(-1, 1), (-1,)], ids=str)
def test_a_score_that_is_taken_from_padding_is_blamed(compare, task, shape):
    class Scorer(Decoder):
        def forward(self, ids, mask):
            return self.head(self.hidden(ids)[torch.arange(len(ids)), mask.sum(1) - 1]).view(shape)

    model, ids = Scorer(1), pad_sequence(RAGGED, batch_first=True)
    runs = lambda m: m(ids, mask=ids > 0), lambda m: [m(each[None], mask=each[None] > 0) for each in RAGGED]
    assert compare(model, *runs, task=task).passed
    bug = inside(model, lambda forward, ids, mask: forward(ids, torch.ones_like(mask)))
    assert compare(model, *runs, bug, task=task).verdict == "diverged"


def test_a_loss_over_other_sequences_is_a_gap_and_one_without_a_partner_a_note(compare):
    assert compare(Decoder(), lambda m: m(IDS[:2], IDS[:2]), lambda m: m(IDS, IDS)).verdict == "inconclusive"

    class Named(Decoder):
        def forward(self, ids, targets=None, **options):
            result = super().forward(ids, targets, **options)
            return {"logits": result} if targets is None else {"logits": result[0], "loss": result[1]}

    result = compare(Named(), decode, lambda m: m(IDS, IDS))
    assert result.passed and "Only the reference is given labels" in str(result)


def test_a_loop_without_a_cache(compare):
    def loop(model):
        for length in range(6, 11):
            model(IDS[:, :length], keep=[-1])

    model = Decoder()
    assert compare(model, loop, whole).passed
    assert first(compare(model, loop, whole, scaled(model.block.mlp))) == [("block.mlp", 0, 0)]


@TASKS
def test_micro_batches_with_a_table_of_positions_and_a_fused_bias(compare, task):
    def training(parts):
        def run(model):
            model.load_state_dict(Decoder().state_dict())
            for ids in IDS.chunk(parts):
                (model(ids, ids.roll(-1, 1))[1] / parts).backward()
            torch.optim.AdamW(model.parameters(), 1e-2).step()

        return run

    result = compare(Decoder(), training(2), training(1), grad=True, task=task)
    assert result.passed and len(result.logprobs.tokens) == 36, result


def test_an_expert_that_is_sometimes_given_no_token(compare):
    class Experts(nn.Module):
        def __init__(self):
            super().__init__()
            self.gate, self.experts = nn.Linear(24, 4), nn.ModuleList(nn.Linear(24, 24) for _ in range(4))

        def forward(self, x):
            rows = x.flatten(0, 1)
            chosen, result = self.gate(rows).argmax(1), torch.zeros_like(rows)
            for number, expert in enumerate(self.experts):
                result[chosen == number] = expert(rows[chosen == number])
            return result.view_as(x)

    model = Decoder()
    model.block.mlp = Experts()
    assert compare(model, decode, whole).passed
    assert compare(model, decode, whole, scaled(model.block.mlp.experts[2])).culprits[0].module == "block.mlp.experts.2"


class Served(nn.Module):
    """As in vLLM: flattened tokens with their positions, a state for each request, and a head that is called apart."""

    def __init__(self):
        super().__init__()
        torch.manual_seed(0)
        self.tokens, self.mix, self.head = nn.Embedding(100, 24), nn.Linear(24, 24), nn.Linear(24, 100)
        self.states, self.requests = {}, []

    def forward(self, input_ids, positions):
        rows = []
        for request, position, row in zip(self.requests, positions, self.tokens(input_ids), strict=True):
            rows.append(row + (0.7 * self.states[request] if position else 0))
            self.states[request] = rows[-1]
        return self.mix(torch.stack(rows))


def serving(*schedule, wants_all=False):
    """Each call is a list of (request, first position, end)."""

    def run(model):
        for call in schedule:
            model.requests = [request for request, start, end in call for _ in range(start, end)]
            ids = torch.cat([RAGGED[request][start:end] for request, start, end in call])
            hidden = model(ids, torch.cat([torch.arange(start, end) for _, start, end in call]))
            model.head(
                hidden if wants_all else hidden[torch.tensor([end - start for _, start, end in call]).cumsum(0) - 1]
            )

    return run


SCHEDULES = {
    "joining and leaving": (
        [(0, 0, 9)],
        [(0, 9, 10), (1, 0, 5)],
        [(1, 5, 6), (2, 0, 7), (0, 10, 11)],
        [(2, 7, 8), (0, 11, 12), (1, 6, 7)],
        [(0, 12, 13), (1, 7, 8), (2, 8, 9)],
        [(2, 9, 10)],
    ),
    "a decode behind a prefill of its length": (
        [(0, 0, 13), (2, 0, 7)],
        [(1, 0, 7), (2, 7, 8)],
        [(2, 8, 9), (1, 7, 8)],
        [(2, 9, 10)],
    ),
    "preempted": ([(0, 0, 13), (1, 0, 5)], [(1, 5, 6), (2, 0, 9)], [(1, 0, 7), (2, 9, 10)], [(1, 7, 8)]),
}


@TASKS
@pytest.mark.parametrize("name", SCHEDULES)
def test_an_engine_with_flattened_tokens(compare, name, task):
    model, at_once = Served(), serving([(n, 0, len(each)) for n, each in enumerate(RAGGED)], wants_all=True)
    result = compare(model, serving(*SCHEDULES[name]), at_once, task=task)
    assert result.passed and result.logprobs.max < 1e-5, result
    assert (
        compare(model, serving(*SCHEDULES[name]), at_once, scaled(model.head), task=task).culprits[0].module == "head"
    )
