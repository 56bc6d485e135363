"""Greedy decoding with an unedited Llama from transformers, with random weights.

On a GPU it has the size of Llama 3.1 8B, and on the CPU it is tiny.
"""

import argparse
import inspect
import statistics
import time

import torch
from transformers import AutoModelForCausalLM, DynamicCache, LlamaConfig

PROMPT_TOKENS, NEW_TOKENS, ROUNDS = 128, 32, 5
SIZES = {
    "cuda": (torch.bfloat16, 4096, 14336, 32, 32, 8, 128256),
    "cpu": (torch.float32, 256, 512, 2, 4, 2, 512),
}


def make_model(device, attention):
    dtype, width, inner, layers, heads, kv_heads, vocabulary = SIZES[device]
    config = LlamaConfig(
        hidden_size=width,
        intermediate_size=inner,
        num_hidden_layers=layers,
        num_attention_heads=heads,
        num_key_value_heads=kv_heads,
        vocab_size=vocabulary,
        rms_norm_eps=1e-5,
        attn_implementation=attention,
    )
    with torch.device(device):
        return AutoModelForCausalLM.from_config(config, dtype=dtype).eval()


def decode(model, tokens):
    """The logits of each step, and the steps per second. The tokens are given, so that one near
    tie can't send two runs down different paths.
    """
    is_recent = "cache" in inspect.signature(model.forward).parameters
    cache = {"cache" if is_recent else "past_key_values": DynamicCache()}
    output = model(tokens[:, :PROMPT_TOKENS], logits_to_keep=1, **cache)
    logits = [output.logits[0, -1].cpu()]
    started = time.perf_counter()
    for token in tokens[:, PROMPT_TOKENS:].split(1, dim=1):
        output = model(token, **cache)
        logits.append(output.logits[0, -1].cpu())
    return torch.stack(logits).float(), NEW_TOKENS / (time.perf_counter() - started)


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--device", default="cuda" if torch.cuda.is_available() else "cpu")
    parser.add_argument(
        "--attention", default="sdpa", help="eager shows how far rounding alone goes"
    )
    parser.add_argument("--save", metavar="FILE", help="keep the logits here")
    parser.add_argument("--compare", metavar="FILE", help="compare the logits with those kept")
    arguments = parser.parse_args()
    torch.manual_seed(0)
    model = make_model(arguments.device, arguments.attention)
    tokens = torch.randint(model.config.vocab_size, (1, PROMPT_TOKENS + NEW_TOKENS))
    with torch.inference_mode():
        rounds = [decode(model, tokens.to(arguments.device)) for _ in range(1 + ROUNDS)]
    print(f"tokens per second: {statistics.median(speed for _, speed in rounds[1:]):.1f}")
    logits = rounds[-1][0]
    if arguments.save:
        torch.save(logits, arguments.save)
    if arguments.compare:
        kept = torch.load(arguments.compare)
        print(f"relative difference of the logits: {(logits - kept).norm() / kept.norm():.2g}")


if __name__ == "__main__":
    main()
