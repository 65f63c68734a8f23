"""GPT-2 continues a text: python samples/26_gpt2.py "Once upon a time" [--tokens 50] [--bits 8] [--model FOLDER]

The model is distilbert/distilgpt2 from Hugging Face, or any GPT-2 in a folder of your own. It is plain NumPy, and one
`@ckw.fuse` runs all its layers. Lengths and positions that change are dynamic, so the kernels for the first tokens
serve all the rest. It needs `pip install "ckw[samples]"`.
"""

import argparse
import json
import math
import sys
from pathlib import Path

import numpy as np
from safetensors import SafetensorError
from safetensors.numpy import load_file
from tokenizers import Tokenizer

import ckw

FILES = ["config.json", "model.safetensors", "tokenizer.json"]
PARTS = ["ln_1", "attn.c_attn", "attn.c_proj", "ln_2", "mlp.c_fc", "mlp.c_proj"]


def norm(x, weight, bias):
    return (x - x.mean(-1, keepdims=True)) / np.sqrt(x.var(-1, keepdims=True) + 1e-5) * weight + bias


def linear(x, weight, bias):
    return x @ weight + bias


def gelu(x):
    return 0.5 * x * (1 + np.tanh(math.sqrt(2 / math.pi) * (x + 0.044715 * x * x * x)))


def attention(q, k, v):
    """Each query sees the keys up to its own, and the last one sees all."""
    (_, new, features), known = q.shape, k.shape[1]
    scores = np.where(np.tri(new, known, known - new, dtype=bool), q @ k.mT / math.sqrt(features), -np.inf)
    e = np.exp(scores - scores.max(-1, keepdims=True))
    return e / e.sum(-1, keepdims=True) @ v


def hidden(model, tokens, cache, start):
    """The last layer's values for tokens that follow `start` others. Their keys and values join those in the cache."""
    end = start + len(tokens)
    x = model["wte"][tokens] + model["wpe"][start:end]
    for layer, (keys, values) in zip(model["layers"], cache, strict=True):
        qkv = linear(norm(x, *layer["ln_1"]), *layer["attn.c_attn"])
        q, keys[:, start:end], values[:, start:end] = qkv.reshape(len(x), 3, len(keys), -1).transpose(1, 2, 0, 3)
        mixed = attention(q, keys[:, :end], values[:, :end]).transpose(1, 0, 2).reshape(x.shape)
        x = x + linear(mixed, *layer["attn.c_proj"])
        x = x + linear(gelu(linear(norm(x, *layer["ln_2"]), *layer["mlp.c_fc"])), *layer["mlp.c_proj"])
    return x


@ckw.fuse
def next_logits(model, tokens, cache, start):
    return norm(hidden(model, tokens, cache, start)[-1], *model["ln_f"]) @ model["wte"].T


def new_cache(model):
    """Room for each layer's keys and values: (layers, 2, heads, positions, features)."""
    positions, width = model["wpe"].shape
    return np.zeros((len(model["layers"]), 2, model["heads"], positions, width // model["heads"]), np.float32)


def generate(model, prompt, count):
    """Yields the likeliest next token, `count` times."""
    cache, tokens, start = new_cache(model), np.array(prompt), 0
    for _ in range(count):
        best = int(next_logits(model, tokens, cache, start).argmax())
        yield best
        tokens, start = np.array([best]), start + len(tokens)


def load_model(folder, bits=None, keep=ckw.constant):
    config = json.loads((folder / "config.json").read_text(encoding="utf-8"))
    stored = {name.removeprefix("transformer."): x for name, x in load_file(folder / "model.safetensors").items()}

    def array(name):
        values = stored[name].astype(np.float32, copy=False)
        if bits and values.ndim == 2 and name != "wpe.weight":
            return ckw.quantize(values, bits, axis=int(name == "wte.weight"))  # Groups run along a product's sums.
        return keep(values)

    def pair(name):
        return array(f"{name}.weight"), array(f"{name}.bias")

    layers = [{part: pair(f"h.{i}.{part}") for part in PARTS} for i in range(config["n_layer"])]
    ends = {"wte": array("wte.weight"), "wpe": array("wpe.weight"), "ln_f": pair("ln_f")}
    return {"layers": layers, "heads": config["n_head"], **ends}


def download(**options):
    from huggingface_hub import snapshot_download

    return Path(snapshot_download("distilbert/distilgpt2", allow_patterns=FILES, **options))


def main(arguments=None):
    parser = argparse.ArgumentParser(description="Continues a text with the likeliest token at each step.")
    parser.add_argument("text")
    parser.add_argument("--tokens", type=int, default=50, help="how many to add")
    parser.add_argument("--bits", type=int, choices=[8, 4], help="quantize the weights")
    parser.add_argument("--model", type=Path, metavar="FOLDER", help=f"has {', '.join(FILES)}; by default, a download")
    options = parser.parse_args(arguments)
    try:
        folder = options.model or download()
        tokenizer = Tokenizer.from_buffer((folder / "tokenizer.json").read_bytes())
        model = load_model(folder, options.bits)
    except (OSError, ValueError, SafetensorError) as error:
        sys.exit(f"error: {error}")
    except KeyError as error:
        sys.exit(f"error: this is not a GPT-2; {error} is missing")
    prompt, room = tokenizer.encode(options.text).ids, len(model["wpe"])
    if not prompt or not 0 <= options.tokens <= room - len(prompt):
        sys.exit(f"error: the text has {len(prompt)} tokens; it needs at least 1, and with those added at most {room}")
    print(tokenizer.decode([*prompt, *generate(model, prompt, options.tokens)]))


if __name__ == "__main__":
    main()
