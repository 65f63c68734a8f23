import runpy
from pathlib import Path

import numpy as np
import pytest
from PIL import Image
from safetensors.numpy import save_file
from scipy import special

from tests.ops import reference

SAMPLES = Path(__file__).parent.parent.parent / "samples"


@pytest.fixture(scope="module")
def resnet():
    return runpy.run_path(str(SAMPLES / "14_resnet.py"))


def convolutions(widths=(8, 8, 16, 32, 32)):
    """The names, filter shapes (O, I, H, W) and strides of a narrow ResNet-18."""
    yield "conv1", "bn1", (widths[0], 3, 7, 7), 2
    for layer in (1, 2, 3, 4):
        for number, inputs in enumerate(widths[layer - 1 : layer + 1]):
            name, outputs, stride = f"layer{layer}.{number}", widths[layer], 2 if layer > 1 and not number else 1
            yield f"{name}.conv1", f"{name}.bn1", (outputs, inputs, 3, 3), stride
            yield f"{name}.conv2", f"{name}.bn2", (outputs, outputs, 3, 3), 1
            if stride == 2:
                yield f"{name}.downsample.0", f"{name}.downsample.1", (outputs, inputs, 1, 1), 2


def seeded_weights(rng):
    weights = {"fc.weight": rng.normal(0, 0.2, (10, 32)), "fc.bias": rng.normal(0, 0.2, 10)}
    for conv, norm, shape, _ in convolutions():
        weights[f"{conv}.weight"] = rng.normal(0, np.prod(shape[1:]) ** -0.5, shape)
        weights |= {f"{norm}.{name}": rng.uniform(0.5, 1.5, shape[0]) for name in ("weight", "running_var")}
        weights |= {f"{norm}.{name}": rng.normal(0, 0.2, shape[0]) for name in ("bias", "running_mean")}
    return {name: value.astype(np.float32) for name, value in weights.items()}


def logits(weights, x):
    layers = {conv: rest for conv, *rest in convolutions()}

    def layer(conv, x):
        norm, shape, stride = layers[conv]
        filters, padding = weights[f"{conv}.weight"].transpose(0, 2, 3, 1), ((shape[2] // 2,) * 2,) * 2
        y = reference.conv2d(x, filters, None, (stride, stride), padding) - weights[f"{norm}.running_mean"]
        return y / np.sqrt(weights[f"{norm}.running_var"] + 1e-5) * weights[f"{norm}.weight"] + weights[f"{norm}.bias"]

    x = reference.pool2d(layer("conv1", x).clip(0), "max", (3, 3), (2, 2), ((1, 1), (1, 1)))
    for name in (conv.removesuffix(".conv2") for conv in layers if conv.endswith(".conv2")):
        skip = layer(f"{name}.downsample.0", x) if f"{name}.downsample.0" in layers else x
        x = (layer(f"{name}.conv2", layer(f"{name}.conv1", x).clip(0)) + skip).clip(0)
    return x.mean(axis=(1, 2)) @ weights["fc.weight"].T + weights["fc.bias"]


@pytest.mark.thorough
@pytest.mark.slow
def test_resnet_classifies_a_file(rng, resnet, tmp_path, capsys):
    weights, photo = seeded_weights(rng), tmp_path / "größe.png"
    save_file(weights, tmp_path / "model.safetensors")
    Image.fromarray(rng.integers(0, 256, (30, 40, 4), np.uint8)).save(photo)
    image = resnet["load_image"](photo)
    expected = logits(weights, image)
    np.testing.assert_allclose(resnet["ResNet18"](weights)(image), expected, atol=1e-4)
    resnet["main"]([str(photo), "--weights", str(tmp_path)])
    best = f"class {expected.argmax()}: {special.softmax(expected).max():.2%}"
    assert capsys.readouterr().out.splitlines()[0] == best


def test_resnet_reads_grey_images_of_either_depth(resnet, tmp_path):
    for name, pixels in (("8.png", np.full((9, 9), 100, np.uint8)), ("16.png", np.full((9, 9), 25700, np.uint16))):
        Image.fromarray(pixels).save(tmp_path / name)
        image = resnet["load_image"](tmp_path / name)
        np.testing.assert_allclose(image * resnet["STD"] + resnet["MEAN"], np.full((1, 224, 224, 3), 100 / 255), 1e-5)


def test_resnet_says_what_is_wrong(resnet, tmp_path):
    photo, arguments = tmp_path / "photo.png", [str(tmp_path / "photo.png"), "--weights", str(tmp_path)]
    with pytest.raises(SystemExit, match="photo.png"):
        resnet["main"](arguments)
    Image.new("RGB", (4, 4)).save(photo)
    with pytest.raises(SystemExit, match="model.safetensors"):
        resnet["main"](arguments)
    save_file({"other": np.ones(1)}, tmp_path / "model.safetensors")
    with pytest.raises(SystemExit, match="not ResNet-18's weights"):
        resnet["main"](arguments)


@pytest.mark.thorough
@pytest.mark.slow
def test_training_learns():
    before, after = runpy.run_path(str(SAMPLES / "15_training.py"))["train"]()
    assert before < 0.6 < 0.95 < after
