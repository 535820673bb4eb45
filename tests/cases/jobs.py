"""Models with their inputs, for pairs of runs. Each builder returns a model whose `job` says how to run it."""

from collections.abc import Callable
from dataclasses import dataclass, field

import torch
import transformers as hf
from torch import nn
from torch.nn import functional

from tests.cases.planted import CASES

TEXTS = ["The committee met on Tuesday to decide whether the old bridge should be repaired.", "Rain is likely today."]


def forward(model, inputs, end_step):
    with torch.no_grad(), model.job.autocast():
        model(**inputs)


def backward(model, inputs, end_step):
    with model.job.autocast():
        out = model(**inputs)
    (out if torch.is_tensor(out) else out.loss).backward()


def generate(model, inputs, end_step):
    inputs = {name: value for name, value in inputs.items() if name != "labels"}
    model.generate(**inputs, max_new_tokens=6, do_sample=False, use_cache=True, pad_token_id=0)


def train(model, inputs, end_step):
    optimizer = model.job.optimizer(model.parameters())
    for step in range(3):
        optimizer.zero_grad()
        backward(model, {name: value.roll(step, -1) for name, value in inputs.items()}, end_step)
        nn.utils.clip_grad_norm_(model.parameters(), 1.0)
        optimizer.step()
        end_step()


@dataclass
class Job:
    inputs: dict
    body: Callable
    autocast_dtype: torch.dtype | None = None
    seed: int = 1
    optimizer: Callable = field(default=lambda parameters: torch.optim.AdamW(parameters, lr=1e-3))

    def autocast(self):
        return torch.autocast("cpu", self.autocast_dtype, enabled=self.autocast_dtype is not None)


def run(model, end_step=lambda: None):
    model.job.body(model, model.job.inputs, end_step)


def with_job(model, inputs, body):
    model.job = Job(inputs, body)
    return model


def tokens(padding=None, vocabulary=256):
    ids = torch.randint(1, vocabulary, (2, 16))
    if padding is None:
        return {"input_ids": ids, "labels": ids}
    mask = torch.ones_like(ids)
    mask[1, slice(5) if padding == "left" else slice(-5, None)] = 0
    labels = ids.masked_fill(mask == 0, -100)
    if padding == "left":
        labels[1, 5] = -100  # a decoder predicts the first token from the padded row before it
    return {"input_ids": ids, "attention_mask": mask, "labels": labels}


SMALL = {"vocab_size": 256, "hidden_size": 64, "intermediate_size": 96, "num_hidden_layers": 2}
SMALL |= {"num_attention_heads": 4, "attn_implementation": "eager"}


def planted_llama():
    model, _ = CASES["same"].prepare("reference")
    ids = torch.randint(256, (2, 32))
    return with_job(model, {"input_ids": ids, "labels": ids}, backward)


def llama(body, padding=None):
    config = hf.LlamaConfig(**SMALL, num_key_value_heads=2, use_cache=False, initializer_range=0.1)
    return with_job(hf.LlamaForCausalLM(config), tokens(padding), body)


def undecided_llama():
    """Its logits nearly tie, so that half precision picks other tokens."""
    model = llama(generate).eval()
    model.lm_head.weight.data.mul_(1e-3).add_(torch.randn(64))
    return model


def mixtral(body):
    config = hf.MixtralConfig(**SMALL, num_key_value_heads=2, num_local_experts=4, use_cache=False)
    config.initializer_range, config._experts_implementation = 0.1, "eager"
    return with_job(hf.MixtralForCausalLM(config), tokens(), body)


def bert(body, dropout=0.0):
    config = hf.BertConfig(**SMALL, hidden_dropout_prob=dropout, attention_probs_dropout_prob=0.0)
    config.initializer_range = 0.1
    return with_job(hf.BertForMaskedLM(config), tokens("right"), body)


class ConvNet(nn.Module):
    def __init__(self):
        super().__init__()
        self.stem = nn.Sequential(nn.Conv2d(3, 16, 3, padding=1), nn.BatchNorm2d(16), nn.ReLU(), nn.MaxPool2d(2))
        self.block = nn.Sequential(
            *(nn.Conv2d(16, 16, 3, padding=1, bias=False), nn.BatchNorm2d(16), nn.ReLU(inplace=True)),
            *(nn.Conv2d(16, 16, 3, padding=1, bias=False), nn.BatchNorm2d(16)),
        )
        self.pool, self.head = nn.AdaptiveAvgPool2d(1), nn.Linear(16, 10)

    def forward(self, images, labels):
        x = self.stem(images)
        x = (x + self.block(x)).relu()
        return functional.cross_entropy(self.head(self.pool(x).flatten(1)), labels)


def convnet(body):
    return with_job(ConvNet(), {"images": torch.randn(8, 3, 16, 16), "labels": torch.randint(10, (8,))}, body)


def vit():
    config = hf.ViTConfig(**SMALL, image_size=16, patch_size=4, num_labels=10, initializer_range=0.1)
    return with_job(
        hf.ViTForImageClassification(config), {"pixel_values": picture(16), "labels": torch.tensor([3, 7])}, backward
    )


def gpt2():
    config = hf.GPT2Config(
        **SMALL, reorder_and_upcast_attn=True, use_cache=False, bos_token_id=1, eos_token_id=1, initializer_range=0.1
    )
    return with_job(hf.GPT2LMHeadModel(config).eval(), tokens(), train)


class Recurrent(nn.Module):
    def __init__(self):
        super().__init__()
        self.embedding, self.rnn, self.head = (
            nn.Embedding(256, 32),
            nn.LSTM(32, 32, batch_first=True),
            nn.Linear(32, 256),
        )

    def forward(self, input_ids, labels):
        return functional.cross_entropy(self.head(self.rnn(self.embedding(input_ids))[0]).mT, labels.roll(1, 1))


def lstm():
    model = with_job(Recurrent(), tokens(), train)
    model.job.optimizer = lambda parameters: torch.optim.SGD(parameters, lr=0.05, momentum=0.9)
    return model


def text(name, padding="right"):
    tokenizer = hf.AutoTokenizer.from_pretrained(name, padding_side=padding)
    tokenizer.pad_token = tokenizer.pad_token or tokenizer.eos_token
    return dict(tokenizer(TEXTS, padding=True, return_tensors="pt"))


def language_model(name, body, padding):
    model = hf.AutoModelForCausalLM.from_pretrained(name, dtype=torch.float32, attn_implementation="eager")
    model.config.use_cache = False
    inputs = text(name, padding)
    inputs["labels"] = inputs["input_ids"].masked_fill(inputs["attention_mask"] == 0, -100)
    return with_job(model, inputs, body)


def minilm():
    name = "sentence-transformers/all-MiniLM-L6-v2"
    return with_job(hf.AutoModel.from_pretrained(name, attn_implementation="eager"), text(name), forward)


def t5():
    name = "google-t5/t5-small"
    model, inputs = hf.T5ForConditionalGeneration.from_pretrained(name, attn_implementation="eager"), text(name)
    return with_job(model, {**inputs, "labels": inputs["input_ids"][:, :6].clone()}, forward)


def picture(size):
    return functional.interpolate(torch.randn(2, 3, size // 8, size // 8), size, mode="bicubic")


def resnet50():
    model = hf.ResNetForImageClassification.from_pretrained("microsoft/resnet-50")
    return with_job(model, {"pixel_values": picture(64)}, forward)


SMALL_JOBS = {
    "planted": planted_llama,
    "llama_left": lambda: llama(backward, "left"),
    "llama_generate": lambda: llama(generate, "left").eval(),
    "llama_undecided": undecided_llama,
    "llama_train": lambda: llama(train),
    "moe": lambda: mixtral(backward),
    "bert": lambda: bert(backward),
    "bert_dropout": lambda: bert(backward, 0.1),
    "bert_train": lambda: bert(train),
    "vit": vit,
    "gpt2_train": gpt2,
    "lstm_train": lstm,
    "moe_train": lambda: mixtral(train),
    "conv": lambda: convnet(backward),
    "conv_train": lambda: convnet(train),
}
PRETRAINED_JOBS = {
    "distilgpt2": lambda: language_model("distilbert/distilgpt2", backward, "right"),
    "smollm": lambda: language_model("HuggingFaceTB/SmolLM2-135M-Instruct", forward, "left"),
    "minilm": minilm,
    "t5": t5,
    "resnet50": resnet50,
}
JOBS = SMALL_JOBS | PRETRAINED_JOBS
