"""Trains a PyTorch network on the OpenCL device, to tell in which of four directions noisy stripes run.

It needs `pip install '.[torch]'`. The one line that is ckw's is the call of `torch.compile`.
"""

import torch
from torch import nn

SIDE, CLASSES, BATCH = 12, 4, 64


def stripes():
    """A batch of images, and their classes."""
    classes = torch.randint(CLASSES, (BATCH,))
    angle, phase = classes.view(-1, 1, 1, 1) * torch.pi / CLASSES, 2 * torch.pi * torch.rand(BATCH, 1, 1, 1)
    i, j = torch.meshgrid(torch.arange(SIDE), torch.arange(SIDE), indexing="ij")
    waves = torch.sin(1.5 * (i * angle.cos() + j * angle.sin()) + phase)
    return waves + 0.5 * torch.randn_like(waves), classes


torch.manual_seed(0)
features = nn.Conv2d(1, 16, 3), nn.BatchNorm2d(16), nn.ReLU(), nn.MaxPool2d(2), nn.AdaptiveAvgPool2d(1)
model = nn.Sequential(*features, nn.Flatten(), nn.Dropout(0.1), nn.Linear(16, CLASSES))
model = torch.compile(model, backend="ckw")

optimiser = torch.optim.Adam(model.parameters(), 0.02)
for _ in range(100):
    images, classes = stripes()
    optimiser.zero_grad()
    nn.functional.cross_entropy(model(images), classes).backward()
    optimiser.step()

with torch.no_grad():
    images, classes = stripes()
    accuracy = (model.eval()(images).argmax(1) == classes).float().mean()
print(f"accuracy {accuracy:.0%}")
assert accuracy > 0.9
