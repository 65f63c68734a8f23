"""The sample's distilgpt2, once the sample has downloaded it.

Perplexity is on the Python Software Foundation's language reference, which comes with Python as `pydoc_data`.
"""

import json
import sys
import time
from pydoc_data.topics import topics

import numpy as np

import ckw
from benchmarks._gpt2 import in_onnx_runtime, in_pytorch
from benchmarks.harness import Row, compare, elsewhere, optional, sample

PROMPT, ADDED = 256, 200
LENGTHS = 12, 40, 256, 5, 700
WINDOW, WINDOWS = 512, 4


def downloaded():
    """The sample and its model's folder, or None."""
    if not all(map(optional, ("huggingface_hub", "safetensors", "tokenizers"))):
        return None
    gpt = sample("gpt2")
    try:
        folder = gpt.download(local_files_only=True)
    except OSError:
        return None
    return (gpt, folder) if all((folder / name).exists() for name in gpt.FILES) else None


def text(gpt, folder):
    words = " ".join(" ".join(topics[name] for name in sorted(topics)).split()[: WINDOW * WINDOWS])
    return np.array(gpt.Tokenizer.from_file(str(folder / "tokenizer.json")).encode(words).ids)


def stepper(gpt, function, model):
    cache = gpt.new_cache(model)
    return lambda tokens, start: function(model, tokens, cache, start)


def perplexity(gpt, model, tokens):
    @ckw.fuse
    def surprise(model, tokens, cache):
        logits = gpt.norm(gpt.hidden(model, tokens[:-1], cache, 0), *model["ln_f"]) @ model["wte"].T
        logits -= logits.max(1, keepdims=True)
        return (np.log(np.exp(logits).sum(1)) - logits[np.arange(len(logits)), tokens[1:]]).mean()

    windows = tokens[: WINDOW * WINDOWS].reshape(WINDOWS, WINDOW)
    return float(np.exp(np.mean([surprise(model, each, gpt.new_cache(model)) for each in windows])))


def from_cold():
    """The seconds to the first and second tokens, and the builds for each prompt."""
    gpt, folder = downloaded()
    model, tokens, stats, times, builds = gpt.load_model(folder), text(gpt, folder), ckw.context().stats, [], []
    for length in LENGTHS:
        before, start = stats.builds, time.perf_counter()
        times += [time.perf_counter() - start for _ in gpt.generate(model, tokens[:length], ADDED)]
        builds.append(stats.builds - before)
    return {"first": times[0], "second": times[1], "builds": builds}


def run():
    if (found := downloaded()) is None:
        yield Row("distilgpt2", 0, note="missing; samples/26_gpt2.py downloads it")
        return
    gpt, folder = found
    plain, fixed, small = gpt.load_model(folder, keep=np.copy), gpt.load_model(folder), gpt.load_model(folder, 8)
    tokens, in_numpy = text(gpt, folder), gpt.next_logits.wrapped
    models = {"constants": fixed, "NumPy arrays": plain, "8 bits": small}
    steps = {name: stepper(gpt, ckw.fuse(in_numpy), model) for name, model in models.items()}
    peers = {
        "NumPy": stepper(gpt, in_numpy, plain),
        "PyTorch": in_pytorch(plain),
        "ONNX Runtime": in_onnx_runtime(plain),
    }
    exact, rounded = (perplexity(gpt, each, tokens) for each in (plain, small))
    notes = {"8 bits": f"perplexity {rounded:.2f}, against {exact:.2f}"}
    for work, start, end, targets in (
        (f"a prompt of {PROMPT} tokens", 0, PROMPT, (1.2, 1.2, None)),
        ("one further token", PROMPT, PROMPT + 1, (1.1, 1.1, 2.5)),
    ):
        given = tokens[start:end], start
        calls = {name: step and (lambda step=step, given=given: step(*given)) for name, step in (steps | peers).items()}
        expected = calls["NumPy"]()
        for name, call in calls.items():
            if call:
                np.testing.assert_allclose(call(), expected, rtol=0.05 if name == "8 bits" else 1e-4)
        times = compare(calls)
        for name, target in zip(models, targets, strict=True):
            yield Row(f"{work}, {name}", times[name], {x: times[x] for x in peers}, target, note=notes.get(name, ""))
    cold = elsewhere(from_cold)
    yield Row("the first token, with an empty driver cache", cold["first"], note=f"two take {cold['second']:.1f} s")
    yield Row(f"{ADDED} tokens after prompts of {LENGTHS}", 0, note=f"builds for each: {cold['builds']}")


if __name__ == "__main__":
    print(json.dumps(globals()[sys.argv[1]]()))
