"""Trains a small convolutional network with `ckw.grad`, to tell in which of four directions noisy stripes run.

An operator's gradient comes from its definition, so the loss is all that there is to write.
"""

import numpy as np

import ckw
from ckw import ops

SIDE, CLASSES, FILTERS = 12, 4, 16


def stripes(rng, count):
    """Images (count, SIDE, SIDE, 1), and their classes."""
    classes = rng.integers(CLASSES, size=count)
    angle, phase = classes[:, None, None] * np.pi / CLASSES, rng.uniform(0, 2 * np.pi, (count, 1, 1))
    i, j = np.indices((SIDE, SIDE))
    waves = np.sin(1.5 * (i * np.cos(angle) + j * np.sin(angle)) + phase)
    return (waves + rng.normal(0, 0.5, waves.shape))[..., None].astype(np.float32), classes


@ckw.fuse
def network(filters, bias, weights, images):
    features = ops.pool2d(ops.relu(ops.conv2d(images, filters, bias)), "max", 2)
    return features.mean(axis=(1, 2)) @ weights


def loss(filters, bias, weights, images, wanted):
    """Cross-entropy, against one-hot rows."""
    logits = network(filters, bias, weights, images)
    logits = logits - logits.max(axis=1, keepdims=True)
    return (np.log(np.exp(logits).sum(axis=1)) - (logits * wanted).sum(axis=1)).mean()


def train(steps=60, rate=0.3, seed=0):
    """Returns the accuracy on unseen images, before and after."""
    rng = np.random.default_rng(seed)
    shapes = (FILTERS, 3, 3, 1), (FILTERS,), (FILTERS, CLASSES)
    parameters = [rng.normal(0, 0.2, shape).astype(np.float32) for shape in shapes]
    unseen, answers = stripes(rng, 256)

    def accuracy():
        return float((network(*parameters, unseen).argmax(axis=1) == answers).mean())

    before, gradients = accuracy(), ckw.grad(loss, argnums=(0, 1, 2))
    for _ in range(steps):
        images, classes = stripes(rng, 32)
        slopes = gradients(*parameters, images, np.eye(CLASSES, dtype=np.float32)[classes])
        for parameter, slope in zip(parameters, slopes, strict=True):
            parameter -= rate * slope
    return before, accuracy()


if __name__ == "__main__":
    print("accuracy {:.0%} before training, {:.0%} after".format(*train()))
