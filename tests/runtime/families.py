"""Small models from transformers with random weights. Each function returns one run of a model."""

import inspect

import torch
import transformers as tf

_TEXT = {"hidden_size": 128, "intermediate_size": 512, "num_hidden_layers": 2, "num_attention_heads": 4, "vocab_size": 512}  # fmt: skip


def _decoding(model, cache=tf.DynamicCache):
    tokens = torch.randint(512, (1, 51))
    name = "cache" if "cache" in inspect.signature(model.forward).parameters else "past_key_values"

    def run(model=model):
        kept = {name: cache()}
        return torch.cat([model(part, **kept).logits for part in tokens.split([48, 1, 1, 1], 1)], 1)

    run.model = model.eval()
    return run


def _encoding(model, **inputs):
    def run(model=model):
        return model(**inputs)[0]

    run.model = model.eval()
    return run


def llama(static=False):
    config = tf.LlamaConfig(**_TEXT, num_key_value_heads=2)
    cache = (lambda: tf.StaticCache(config, max_cache_len=64)) if static else tf.DynamicCache
    return _decoding(tf.LlamaForCausalLM(config), cache)


def gpt2():
    return _decoding(tf.GPT2LMHeadModel(tf.GPT2Config(n_embd=128, n_layer=2, n_head=4, vocab_size=512, bos_token_id=0, eos_token_id=0)))  # fmt: skip


def bert():
    mask = torch.ones(3, 40, dtype=torch.long).tril(30)
    return _encoding(tf.BertModel(tf.BertConfig(**_TEXT)), input_ids=torch.randint(512, (3, 40)), attention_mask=mask)  # fmt: skip


def vit():
    config = tf.ViTConfig(**_TEXT, image_size=64, patch_size=8)
    return _encoding(tf.ViTModel(config), pixel_values=torch.randn(2, 3, 64, 64))


def whisper():
    sides = {f"{side}_{key}": n for side in ("encoder", "decoder") for key, n in (("layers", 2), ("attention_heads", 4), ("ffn_dim", 512))}  # fmt: skip
    config = tf.WhisperConfig(d_model=128, vocab_size=512, max_source_positions=50, pad_token_id=0, bos_token_id=1, eos_token_id=2, decoder_start_token_id=1, **sides)  # fmt: skip
    inputs = {"input_features": torch.randn(2, 80, 100), "decoder_input_ids": torch.randint(512, (2, 12))}  # fmt: skip
    return _encoding(tf.WhisperForConditionalGeneration(config), **inputs)


def resnet():
    config = tf.ResNetConfig(embedding_size=32, hidden_sizes=[128, 256], depths=[2, 1])
    return _encoding(tf.ResNetModel(config), pixel_values=torch.randn(2, 3, 64, 64))


def resnet_with_channels_last():
    run = resnet()
    run.model.to(memory_format=torch.channels_last)
    return run


def mixtral():
    return _decoding(tf.MixtralForCausalLM(tf.MixtralConfig(**_TEXT, num_key_value_heads=2)))
