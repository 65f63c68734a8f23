"""Language models, which add a little to a cache on each call."""

import json
import runpy
from pathlib import Path

import numpy as np
import pytest
from safetensors.numpy import save_file
from tokenizers import Tokenizer, models, pre_tokenizers

import ckw
from ckw.runtime.jit import ledger
from tests.fusion.agree import agree, agree_at_each, floats, same
from tests.fusion.interpreted import interpreting

WORDS, WIDTH, HEADS, LAYERS, POSITIONS = 97, 64, 2, 3, 400


@pytest.fixture(scope="module")
def gpt():
    return runpy.run_path(str(Path(__file__).parents[2] / "samples" / "26_gpt2.py"))


@pytest.fixture
def folder(rng, tmp_path):
    """A small GPT-2, stored as Hugging Face does."""
    products = {"attn.c_attn": (1, 3), "attn.c_proj": (1, 1), "mlp.c_fc": (1, 4), "mlp.c_proj": (4, 1)}
    layers = [f"h.{number}" for number in range(LAYERS)]
    shapes = {f"{x}.{name}": tuple(np.multiply(WIDTH, each)) for x in layers for name, each in products.items()}
    shapes |= dict.fromkeys(["ln_f", *(f"{x}.ln_{number}" for x in layers for number in (1, 2))], (WIDTH,))
    weights = {f"{name}.weight": rng.normal(len(shape) == 1, 0.2, shape) for name, shape in shapes.items()}
    weights |= {f"{name}.bias": rng.normal(0, 0.1, shape[-1]) for name, shape in shapes.items()}
    weights |= {"wte.weight": rng.normal(0, 0.3, (WORDS, WIDTH)), "wpe.weight": rng.normal(0, 1, (POSITIONS, WIDTH))}
    save_file({f"transformer.{name}": np.float32(x) for name, x in weights.items()}, tmp_path / "model.safetensors")
    (tmp_path / "config.json").write_text(json.dumps({"n_layer": LAYERS, "n_head": HEADS}))
    tokenizer = Tokenizer(models.WordLevel({f"w{number}": number for number in range(WORDS)}, "w0"))
    tokenizer.pre_tokenizer = pre_tokenizers.Whitespace()
    tokenizer.save(str(tmp_path / "tokenizer.json"))
    return tmp_path


def logits_of(model, tokens):
    """For every position, in float64, with no cache and one head at a time."""

    def norm(x, weight, bias):
        return (x - x.mean(1)[:, None]) / (x.var(1)[:, None] + 1e-5) ** 0.5 * weight + bias

    def dense(x, weight, bias):
        return x @ np.asarray(weight) + bias

    def head(q, k, v):
        weights = np.tril(np.exp(q @ k.T / q.shape[1] ** 0.5))
        return weights @ v / weights.sum(1)[:, None]

    words = np.asarray(model["wte"], np.float64)
    x = words[tokens] + model["wpe"][: len(tokens)]
    for layer in model["layers"]:
        parts = np.split(dense(norm(x, *layer["ln_1"]), *layer["attn.c_attn"]), 3 * HEADS, axis=1)
        x = x + dense(np.hstack([head(*parts[number::HEADS]) for number in range(HEADS)]), *layer["attn.c_proj"])
        y = dense(norm(x, *layer["ln_2"]), *layer["mlp.c_fc"])
        x = x + dense(y / (1 + np.exp(-((8 / np.pi) ** 0.5) * (y + 0.044715 * y**3))), *layer["mlp.c_proj"])
    return norm(x, *model["ln_f"]) @ words.T


def is_greedy(model, prompt, added):
    return logits_of(model, [*prompt, *added])[len(prompt) - 1 : -1].argmax(1).tolist() == added


@pytest.mark.slow
def test_the_sample_continues_a_text(gpt, folder, capsys):
    gpt["main"](["w5 w17 w3", "--tokens", "12", "--model", str(folder)])
    tokens = [int(word[1:]) for word in capsys.readouterr().out.split()]
    assert tokens[:3] == [5, 17, 3] and len(tokens) == 15 and len({*tokens[3:]}) > 3
    assert is_greedy(gpt["load_model"](folder, keep=np.asarray), tokens[:3], tokens[3:])


def test_the_sample_says_what_is_wrong(gpt, folder):
    def fails(message, *arguments):
        with pytest.raises(SystemExit, match=message):
            gpt["main"]([*arguments, "--model", str(folder)])

    fails("has 0 tokens", "")
    fails(f"at most {POSITIONS}", "w1 w2", "--tokens", str(POSITIONS - 1))
    save_file({"other": np.ones(1)}, folder / "model.safetensors")
    fails("not a GPT-2", "w1")
    (folder / "tokenizer.json").write_text("{")
    fails("error: ", "w1")
    (folder / "tokenizer.json").unlink()
    fails("tokenizer.json", "w1")


@pytest.mark.thorough
@pytest.mark.slow
@pytest.mark.parametrize("bits", [None, 8])
def test_two_prompts_build_all_that_later_ones_need(rng, gpt, folder, bits, monkeypatch):
    monkeypatch.setattr(ledger, "BUILD_SECONDS", 1e9)
    model, plain, builds = gpt["load_model"](folder, bits), gpt["load_model"](folder, bits, np.asarray), []
    for length in (7, 4, 60, 1, 380, 2):
        prompt = rng.integers(0, WORDS, length).tolist()
        assert is_greedy(plain, prompt, [*gpt["generate"](model, prompt, 20)])
        builds.append(ckw.context().stats.builds)
    assert builds[1] == builds[-1]


@pytest.mark.thorough
@pytest.mark.slow
def test_the_logits_are_right_on_either_path(rng, gpt, folder, path):
    model, tokens = gpt["load_model"](folder, keep=np.asarray), rng.integers(0, WORDS, 12)
    cache, expected = gpt["new_cache"](model), np.float32(logits_of(model, tokens))
    for start, end in ((0, 10), (10, 11), (11, 12)):
        same(gpt["next_logits"](model, tokens[start:end], cache, start), expected[end - 1], loosen=5)


def append(cache, x, at):
    cache[:, at : at + len(x)] = x
    return x @ cache[:, : at + len(x)].mT


def add_twice(cache, x, at):
    cache[0, at : at + len(x)] += x
    y = x @ cache[0].T
    cache[1, at : at + len(x)] = y[:, :32] - cache[1, :1]
    return x @ cache[1].T


def read_before_and_after(cache, x, at):
    old = cache.copy()
    cache.reshape(-1, 32)[at : at + 2 * len(x) : 2][::-1] = x
    return x @ cache[0].T @ old[0], old


def shift(cache, x, at):
    cache[:, at + 1 : at + 9] = cache[:, at : at + 8]
    cache.T[3] = x[0, 0]
    return x @ cache.mT


def look_up(cache, x, at):
    cache[:, at] = x[x[0, :1].astype(int) * 0 + at]
    return x @ cache.mT


WRITERS = [append, add_twice, read_before_and_after, shift, look_up]
CALLS = [(floats(2, 80, 32), floats(rows, 32), at) for rows, at in ((5, 0), (1, 0), (3, 2), (2, 9), (4, 1))]


@pytest.mark.parametrize("function", WRITERS)
def test_an_operator_sees_what_was_written_to_its_operand(function):
    with interpreting():
        agree_at_each(function, CALLS)


@pytest.mark.thorough
@pytest.mark.parametrize("function", WRITERS)
def test_kernels_see_it_too(function, path):
    agree_at_each(function, CALLS[2:4] if function is look_up else CALLS[2:3])


@pytest.mark.memory
def test_a_cache_is_written_in_place(path):
    fused = agree(append, *CALLS[2])
    assert "0 B of temporaries" in fused.explain(*CALLS[2])


def test_a_network_waits_longer_for_a_kernel_of_one_shape(monkeypatch):
    def deep(x):
        for _ in range(12):
            x = x - x.max(0) / x.sum(0)
        return x

    def traces_of(function):
        fused = ckw.fuse(function)
        with interpreting() as traces:
            for rows in (2, 3, 3, 3, 3):
                fused(np.ones((rows, 5)))
        return traces.call_count

    monkeypatch.setattr(ledger, "_ELEMENT_SECONDS", 1)
    monkeypatch.setattr(ledger, "BUILD_SECONDS", 20)
    assert (traces_of(lambda x: x.sum(0)), traces_of(deep)) == (3, 2)


def test_a_result_that_grows_reuses_its_memory():
    pool = ckw.context().pool
    pool.clear()
    assert len({pool.empty_host((rows, 768), np.float32).ctypes.data for rows in range(260, 280)}) <= 2


def test_many_caches_are_still_checked_for_overlap_on_a_warm_call():
    @ckw.kernel
    def spread(w, a, b, c, d, x, y, z):
        i = w.grid(a.dim(0))
        for each in (a, b, c, d):
            each.store(x.load(a.dim(0) - 1 - i) + y.load(i) + z.load(i), i)

    def fresh():
        return np.frombuffer(bytearray(np.arange(50, dtype=np.float32).tobytes()), np.float32)

    a, b, c, d, x, y, z = (fresh() for _ in range(7))
    for _ in range(4):
        spread(a, b, c, d, x, y, z)
    spread(a, b, c, x[:], x, y, z)
    same(x, 49 + fresh())
    with pytest.raises(ckw.ArgumentError, match="both written"):
        spread(a, b, c, a[:], x, y, z)
