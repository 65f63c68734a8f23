"""ResNet-18 classifies an image: python samples/14_resnet.py photo.jpg [--weights FOLDER]

The weights are timm/resnet18.a1_in1k from Hugging Face, or `model.safetensors` in a folder of your own. Batch
normalisation is folded into the filters, `ckw.constant` lets their packed forms be kept, and `@ckw.fuse` runs each
bias, residual add and ReLU before its convolution's store. It needs `pip install "ckw[samples]"`.
"""

import argparse
import sys
from pathlib import Path

import numpy as np
from PIL import Image, ImageOps
from safetensors import SafetensorError
from safetensors.numpy import load_file

import ckw
from ckw import ops

MEAN, STD = np.float32([0.485, 0.456, 0.406]), np.float32([0.229, 0.224, 0.225])


def folded(weights, conv, norm):
    """The filters (O, H, W, I) and bias of a convolution and the batch normalisation after it."""
    scale = weights[f"{norm}.weight"] / np.sqrt(weights[f"{norm}.running_var"].astype(np.float64) + 1e-5)
    filters = weights[f"{conv}.weight"].transpose(0, 2, 3, 1) * scale[:, None, None, None]
    bias = weights[f"{norm}.bias"] - weights[f"{norm}.running_mean"] * scale
    return ckw.constant(filters.astype(np.float32)), ckw.constant(bias.astype(np.float32))


@ckw.fuse
def stem(x, w, bias):
    return ops.relu(ops.pool2d(ops.conv2d(x, w, bias, stride=2, padding=3), "max", 3, stride=2, padding=1))


@ckw.fuse
def block(x, w1, bias1, w2, bias2, w_skip=None, bias_skip=None):
    """A block with filters on its shortcut halves the image."""
    skip = x if w_skip is None else ops.conv2d(x, w_skip, bias_skip, stride=2)
    y = ops.relu(ops.conv2d(x, w1, bias1, stride=1 if w_skip is None else 2, padding=1))
    return ops.relu(ops.conv2d(y, w2, bias2, padding=1) + skip)


@ckw.fuse
def head(x, w, bias):
    return x.mean(axis=(1, 2)) @ w + bias


class ResNet18:
    """Takes weights under PyTorch's names, and maps images (N, H, W, 3) to logits."""

    def __init__(self, weights):
        self.layers = [(stem, folded(weights, "conv1", "bn1"))]
        for name in (f"layer{layer}.{number}" for layer in (1, 2, 3, 4) for number in (0, 1)):
            parts = [("conv1", "bn1"), ("conv2", "bn2"), ("downsample.0", "downsample.1")]
            present = [(f"{name}.{conv}", f"{name}.{norm}") for conv, norm in parts]
            present = present if f"{name}.downsample.0.weight" in weights else present[:2]
            self.layers.append((block, [each for names in present for each in folded(weights, *names)]))
        self.layers.append((head, [ckw.constant(np.float32(weights[name].T)) for name in ("fc.weight", "fc.bias")]))

    def __call__(self, images):
        x = ckw.to_device(images)  # On the device, the layers queue up without waiting for each other.
        for layer, parameters in self.layers:
            x = layer(x, *parameters)
        return x.get()


def load_weights(folder=None):
    if folder is not None:
        return load_file(Path(folder) / "model.safetensors")
    from huggingface_hub import hf_hub_download

    return load_file(hf_hub_download("timm/resnet18.a1_in1k", "model.safetensors"))


def load_image(path):
    """The middle of an image, as the model was evaluated: 224 of the 235 pixels across its shorter side."""
    with Image.open(path) as file:
        image = ImageOps.exif_transpose(file)
    if image.mode.startswith("I;16"):  # Converting it would clip at 255.
        image = Image.fromarray((np.asarray(image) >> 8).astype(np.uint8))
    pixels = np.asarray(ImageOps.fit(image.convert("RGB"), (235, 235), Image.Resampling.BICUBIC), np.float32)
    return (pixels[None, 6:230, 6:230] / 255 - MEAN) / STD


def main(arguments=None):
    parser = argparse.ArgumentParser(description="Prints an image's five likeliest ImageNet classes.")
    parser.add_argument("image")
    parser.add_argument("--weights", metavar="FOLDER", help="a folder with model.safetensors; by default, a download")
    options = parser.parse_args(arguments)
    try:
        image, network = load_image(options.image), ResNet18(load_weights(options.weights))
    except (OSError, SafetensorError, Image.DecompressionBombError) as error:
        sys.exit(f"error: {error}")
    except KeyError as error:
        sys.exit(f"error: these are not ResNet-18's weights; {error} is missing")
    probabilities = ops.softmax(network(image))[0]
    for number in np.argsort(-probabilities)[:5]:
        print(f"class {number}: {probabilities[number]:.2%}")


if __name__ == "__main__":
    main()
