"""Decoding at batch 1 as fast as transformers goes: a static cache, torch.compile and CUDA graphs.

The weights are random. On a GPU the model has the size of Llama 3.1 8B or of Qwen2 7B, and on the
CPU it is tiny.
"""

import argparse
import inspect
import time

import torch
from transformers import AutoModelForCausalLM, LlamaConfig, Qwen2Config, StaticCache

KEYS = (
    "hidden_size",
    "intermediate_size",
    "num_hidden_layers",
    "num_attention_heads",
    "num_key_value_heads",
    "vocab_size",
)
FAMILIES = {
    "llama": (LlamaConfig, (4096, 14336, 32, 32, 8, 128256)),
    "qwen2": (Qwen2Config, (3584, 18944, 28, 28, 4, 152064)),
}
TINY = (64, 96, 2, 2, 2, 160)
WARM_UP_TOKENS = 4


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--family", choices=FAMILIES, default="llama")
    arguments = parser.parse_args()
    on_gpu = torch.cuda.is_available()
    device, dtype = ("cuda", torch.bfloat16) if on_gpu else ("cpu", torch.float32)
    prompt_tokens, new_tokens = (128, 128) if on_gpu else (8, 8)

    torch.manual_seed(0)
    kind, sizes = FAMILIES[arguments.family]
    config = kind(**dict(zip(KEYS, sizes if on_gpu else TINY, strict=True)))
    with torch.device(device):
        model = AutoModelForCausalLM.from_config(config, dtype=dtype).eval()
        # The tokens are given, so that one near tie can't send two runs down different paths.
        tokens = torch.randint(config.vocab_size, (1, prompt_tokens + new_tokens))
    name = "cache" if "cache" in inspect.signature(model.forward).parameters else "past_key_values"
    cache = {name: StaticCache(config, max_cache_len=tokens.shape[1])}
    mode = "reduce-overhead" if on_gpu else None
    step = torch.compile(model, mode=mode, fullgraph=True, dynamic=False)

    with torch.no_grad():
        model(tokens[:, :prompt_tokens], logits_to_keep=1, **cache)
        for index, position in enumerate(range(prompt_tokens, tokens.shape[1])):
            if index == WARM_UP_TOKENS:
                started = time.perf_counter()
            token = tokens[0, position].clone().view(1, 1)
            position_ids = torch.full_like(token, position)
            step(token, position_ids=position_ids, **cache).logits.argmax().item()
    speed = (new_tokens - WARM_UP_TOKENS) / (time.perf_counter() - started)
    print(f"tokens per second: {speed:.1f}")


if __name__ == "__main__":
    main()
