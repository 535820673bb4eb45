"""Healthy runs of other people's architectures: tiny random models of transformers, and pretrained ones."""

import functools

import torch
import transformers as hf

from tests.cases import jobs

TEXT = {"vocab_size": 256, "hidden_size": 64, "intermediate_size": 96, "num_hidden_layers": 3, "num_attention_heads": 4}
TEXT |= {"pad_token_id": 0, "bos_token_id": 1, "eos_token_id": 2, "initializer_range": 0.08}
PASSAGE = (
    "The committee met on Tuesday to decide whether the old bridge should be repaired or replaced. Its engineers "
    "had measured the rust on every beam, and their report ran to 214 pages.\n\nNobody had read it. The mayor, who "
    "crosses the river twice a day, asked what a new bridge would cost, and then asked again, more quietly."
)


def _built(auto, config, inputs, body=jobs.train):
    config._attn_implementation, config.use_cache = "eager", False
    return jobs.with_job(auto.from_config(config).eval(), inputs, body)


def decoder(family, **options):
    config = hf.AutoConfig.for_model(family, **TEXT | options)
    return _built(hf.AutoModelForCausalLM, config, jobs.tokens())


def encoder(family, **options):
    return _built(hf.AutoModelForMaskedLM, hf.AutoConfig.for_model(family, **TEXT | options), jobs.tokens("right"))


def translator(family, **options):
    inputs = jobs.tokens("right") | {"labels": torch.randint(3, 256, (2, 9))}
    config = hf.AutoConfig.for_model(family, vocab_size=256, d_model=64, decoder_start_token_id=1, **options)
    return _built(hf.AutoModelForSeq2SeqLM, config, inputs)


def classifier(family, training=False, **options):
    inputs = {"pixel_values": torch.cat([jobs.picture(32) for _ in range(4)]), "labels": torch.randint(10, (8,))}
    config = hf.AutoConfig.for_model(family, num_labels=10, image_size=32, **options)
    return _built(hf.AutoModelForImageClassification, config, inputs).train(training)


def pretrained(auto, name, inputs, body=jobs.backward):
    model = auto.from_pretrained(name, dtype=torch.float32, attn_implementation="eager")
    model.config.use_cache = False
    return jobs.with_job(model, inputs, body)


def pretrained_text(auto, name, body=jobs.backward):
    ids = hf.AutoTokenizer.from_pretrained(name)(PASSAGE, return_tensors="pt").input_ids
    return pretrained(auto, name, {"input_ids": ids, "labels": ids}, body)


def whisper():
    labels = torch.tensor([[50259, 50359, 50363, 440, 7482, 1131, 322, 10017, 13, 50257]])
    inputs = {"input_features": torch.randn(1, 80, 375).repeat_interleave(8, -1) * 0.4, "labels": labels}
    return pretrained(hf.WhisperForConditionalGeneration, "openai/whisper-tiny", inputs, jobs.forward)


def _each(build, **families):
    return {family: functools.partial(build, family, **options) for family, options in families.items()}


GROUPED, EXPERTS = {"num_key_value_heads": 2, "head_dim": 16}, {"moe_intermediate_size": 32, "num_experts_per_tok": 2}
SMALL = {
    **_each(decoder, qwen3=GROUPED, gemma2=GROUPED | {"sliding_window": 8}, phi3={}, gpt_neox={}, bloom={}),
    **_each(decoder, opt={"ffn_dim": 96, "word_embed_proj_dim": 64}, mamba={"state_size": 4, "num_hidden_layers": 2}),
    **_each(decoder, qwen3_moe=GROUPED | EXPERTS | {"num_experts": 8}),
    **_each(encoder, roberta={}, albert={"embedding_size": 32}, **{"deberta-v2": {}}),
    **_each(translator, t5={"d_ff": 96, "d_kv": 16, "num_heads": 4, "num_layers": 2}),
    **_each(
        translator,
        bart={"encoder_layers": 2, "decoder_layers": 2, "encoder_ffn_dim": 96, "decoder_ffn_dim": 96},
    ),
    **_each(
        classifier,
        convnext={"hidden_sizes": [16, 32], "depths": [1, 2], "num_stages": 2, "layer_scale_init_value": 0.5},
        swin={"embed_dim": 16, "depths": [2, 2], "num_heads": [2, 4], "window_size": 4},
        resnet={"training": True, "embedding_size": 16, "hidden_sizes": [16, 32], "depths": [2, 2]},
    ),
}
_IMAGES = hf.AutoModelForImageClassification
PRETRAINED = {
    "distilgpt2": lambda: pretrained_text(hf.AutoModelForCausalLM, "distilbert/distilgpt2"),
    "smollm": lambda: pretrained_text(hf.AutoModelForCausalLM, "HuggingFaceTB/SmolLM2-135M-Instruct"),
    "pythia": lambda: pretrained_text(hf.AutoModelForCausalLM, "EleutherAI/pythia-70m"),
    "distilbert": lambda: pretrained_text(hf.AutoModelForMaskedLM, "distilbert/distilbert-base-uncased"),
    "t5-small": lambda: pretrained_text(hf.AutoModelForSeq2SeqLM, "google-t5/t5-small"),
    "whisper": whisper,
    "dinov2": lambda: pretrained(
        hf.AutoModel, "facebook/dinov2-small", {"pixel_values": jobs.picture(112)}, jobs.forward
    ),
    "resnet50": lambda: pretrained(
        _IMAGES, "microsoft/resnet-50", {"pixel_values": jobs.picture(64), "labels": torch.tensor([3, 700])}
    ),
}
ZOO = {f"zoo_{name}": build for name, build in (SMALL | PRETRAINED).items()}
