"""The same three sequences, given to a language model in each of the ways that people use."""

import itertools

import torch
import transformers as hf
from torch.nn.utils.rnn import pad_sequence

_generator = torch.Generator().manual_seed(1)
SEQUENCES = [torch.randint(1, 256, (length,), generator=_generator) for length in (13, 8, 10)]
DECODED = 4  # of each sequence's tokens
SIZES = {"vocab_size": 256, "hidden_size": 64, "intermediate_size": 96, "num_hidden_layers": 3}
SIZES |= {"num_attention_heads": 4, "num_key_value_heads": 2, "initializer_range": 0.1}


def language_model(dtype=torch.float32, kind="llama", attention="sdpa", **options):
    torch.manual_seed(0)
    config = hf.AutoConfig.for_model(kind, **SIZES | options, pad_token_id=0, bos_token_id=None, eos_token_id=None)
    return hf.AutoModelForCausalLM.from_config(config, attn_implementation=attention).to(dtype).eval()


def padded(sequences, side="right"):
    ids = pad_sequence(list(sequences), batch_first=True, padding_side=side)
    mask = (ids != 0).long()
    return {"input_ids": ids, "attention_mask": mask, "position_ids": (mask.cumsum(1) - 1).clamp(min=0)}


def packed(sequences):
    positions = torch.cat([torch.arange(len(each)) for each in sequences])
    return {"input_ids": torch.cat(list(sequences))[None], "position_ids": positions[None]}


def in_pieces(model, batch, cuts, end_step=lambda: None):
    """Feeds the columns between these cuts, one call after another, with a cache."""
    cache = None
    for start, end in itertools.pairwise([0, *cuts, batch["input_ids"].shape[1]]):
        piece = {name: each[:, 0 if "mask" in name else start : end] for name, each in batch.items()}
        cache = model(**piece, past_key_values=cache, use_cache=True).past_key_values
        end_step()


def decode(model, end_step=lambda: None, sequences=SEQUENCES):
    batch = padded(sequences, "left")
    length = batch["input_ids"].shape[1]
    in_pieces(model, batch, range(length - DECODED, length), end_step)


def decode_alone(model, end_step=lambda: None):
    for each in SEQUENCES:
        in_pieces(model, {"input_ids": each[None]}, range(len(each) - DECODED, len(each)), end_step)


def once(inputs):
    return lambda model, end_step=None: model(**inputs, use_cache=False)


def without(name, inputs):
    return {key: each for key, each in inputs.items() if key != name}


INFERENCE = {
    "right": once(without("position_ids", padded(SEQUENCES))),
    "left": once(padded(SEQUENCES, "left")),
    "permuted": once(padded(SEQUENCES[::-1])),
    "packed": once(packed(SEQUENCES)),
    "alone": lambda model, end_step=None: [model(each[None], use_cache=False) for each in SEQUENCES],
    "chunked": lambda model, end_step=lambda: None: in_pieces(model, padded(SEQUENCES, "left"), (7, 10), end_step),
    "decode": decode,
    "decode_alone": decode_alone,
}


def training(batches, layout=padded, scale=1.0, unscale=1.0):
    """One update from the mean loss over all tokens, which these micro-batches accumulate."""
    count = sum(len(each) - 1 for each in SEQUENCES)

    def run(model, end_step=lambda: None):
        optimizer = torch.optim.SGD(model.parameters(), 0.5)
        for number, sequences in enumerate(batches):
            if number:
                end_step()
            batch = layout(sequences)
            labels = batch["input_ids"].masked_fill((batch["input_ids"] == 0) | (batch["position_ids"] == 0), -100)
            share = sum(len(each) - 1 for each in sequences) / count
            (model(**batch, labels=labels, use_cache=False).loss * share * scale).backward()
        for gradient in (each.grad for each in model.parameters() if each.grad is not None):
            gradient /= unscale
        optimizer.step()

    return run


TRAINING = {
    "batch": training([SEQUENCES]),
    "micro_batches": training([SEQUENCES[:1], SEQUENCES[1:]]),
    "packed_batch": training([SEQUENCES], packed),
}
LAYOUTS = INFERENCE | TRAINING


def run(layout, model, end_step=lambda: None):
    with torch.set_grad_enabled(layout in TRAINING):
        LAYOUTS[layout](model, end_step)
