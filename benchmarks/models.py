"""PyTorch models through `torch.compile(backend="ckw")`, against eager PyTorch, Inductor and ONNX Runtime.

It needs PyTorch and transformers, and downloads five models. Each row runs in a new process with empty caches.
"""

import json
import os
import statistics
import sys
import tempfile
import time
from pathlib import Path

from benchmarks.harness import Row, compare, elsewhere, optional

BATCHES = 1, 8
TIMING = {"seconds": 0.5, "rounds": 3}


def first_call(function):
    start = time.perf_counter()
    return function(), time.perf_counter() - start


def on_onnx_runtime(model, inputs, folder):
    import torch

    if (runtime := optional("onnxruntime")) is None:
        return None
    torch.onnx.export(model, (), path := Path(folder, "model.onnx"), kwargs=inputs, verbose=False)
    session = runtime.InferenceSession(path)
    feeds = {each.name: inputs[each.name].numpy() for each in session.get_inputs()}
    return lambda: session.run(None, feeds)


def inference(name, batch):
    import torch

    from benchmarks._models import pretrained

    model, inputs = pretrained(name, int(batch))
    compiled = {
        "ckw": torch.compile(model, backend="ckw"),
        "Inductor": torch.compile(model),
        "frozen": torch.compile(model, backend="ckw", options={"freeze": True}),
    }
    with tempfile.TemporaryDirectory() as folder, torch.no_grad():
        os.environ["TORCHINDUCTOR_CACHE_DIR"] = folder
        calls = {peer: lambda each=each: each(**inputs)[0] for peer, each in (compiled | {"eager": model}).items()}
        firsts, expected = {}, calls["eager"]()
        for peer in compiled:
            found, firsts[peer] = first_call(calls[peer])
            torch.testing.assert_close(found, expected, rtol=1e-3, atol=1e-3)
        return compare(calls | {"ONNX Runtime": on_onnx_runtime(model, inputs, folder)}, **TIMING), firsts


def training(name):
    """A step is the forward pass, the backward pass, and SGD with momentum."""
    import torch

    from benchmarks import _models

    def step(backend):
        torch.manual_seed(0)
        model, x, labels = getattr(_models, name)()
        optimiser = torch.optim.SGD(model.parameters(), 1e-3, 0.9)
        model = torch.compile(model, backend=backend) if backend else model

        def call():
            optimiser.zero_grad()
            torch.nn.functional.cross_entropy(model(x), labels).backward()
            optimiser.step()

        return call

    with tempfile.TemporaryDirectory() as folder:
        os.environ["TORCHINDUCTOR_CACHE_DIR"] = folder
        calls = {"ckw": step("ckw"), "Inductor": step("inductor"), "eager": step(None)}
        firsts = {peer: first_call(each)[1] for peer, each in calls.items()}
        return compare(calls, **TIMING), firsts


def note(firsts):
    return f"first call {firsts['ckw']:.0f} s, Inductor's {firsts['Inductor']:.0f} s"


def run():
    if not (optional("torch") and optional("transformers")):
        return
    from benchmarks._models import PRETRAINED

    ratios = []
    for name in PRETRAINED:
        for batch in BATCHES:
            times, firsts = elsewhere(inference, name, batch)
            ours, frozen = times.pop("ckw"), times.pop("frozen")
            best = min(each for peer, each in times.items() if each and peer != "eager")
            ratios.append((times["eager"] / ours, best / ours, best / frozen))
            yield Row(
                f"{name}, batch {batch}", ours, times, 0.9, ("eager",), f"frozen {frozen * 1e3:.1f} ms; {note(firsts)}"
            )
    labels = "against eager (target 1.5)", "against Inductor and ONNX Runtime (target 1.1)", "the same, frozen"
    for label, column in zip(labels, zip(*ratios, strict=True), strict=True):
        yield Row(f"geometric mean {label}", 0, note=f"{statistics.geometric_mean(column):.2f}x")
    for name in ("transformer", "resnet18"):
        times, firsts = elsewhere(training, name)
        yield Row(f"a training step of {name}", times.pop("ckw"), times, 1.2, ("eager",), note(firsts))


if __name__ == "__main__":
    print(json.dumps(globals()[sys.argv[1]](*sys.argv[2:])))
