"""The PyTorch models that `models` times, each with inputs for a batch."""

import itertools

import torch
import transformers
from torch import nn

TOKENS = 128


def _tokens(batch, length=TOKENS):
    return torch.randint(1000, 20000, (batch, length))


def _bert(batch):
    mask = torch.ones(batch, TOKENS, dtype=torch.int64)
    mask[0, -20:] = 0
    return {"input_ids": _tokens(batch), "attention_mask": mask}


def _images(batch):
    return {"pixel_values": torch.randn(batch, 3, 224, 224)}


def _whisper(batch):
    return {"input_features": torch.randn(batch, 80, 3000), "decoder_input_ids": _tokens(batch, 32), "use_cache": False}


PRETRAINED = {
    "bert": ("google-bert/bert-base-uncased", "AutoModel", _bert),
    "vit": ("google/vit-base-patch16-224", "AutoModelForImageClassification", _images),
    "resnet50": ("microsoft/resnet-50", "AutoModelForImageClassification", _images),
    "whisper": ("openai/whisper-tiny", "AutoModelForSpeechSeq2Seq", _whisper),
    "gpt2": ("distilbert/distilgpt2", "AutoModelForCausalLM", lambda n: {"input_ids": _tokens(n), "use_cache": False}),
}


def pretrained(name, batch):
    """The model, and its keyword arguments."""
    repository, kind, inputs = PRETRAINED[name]
    transformers.logging.disable_progress_bar()
    transformers.logging.set_verbosity_error()
    torch.manual_seed(0)
    return getattr(transformers, kind).from_pretrained(repository).eval(), inputs(batch)


def transformer(dropout=0.1):
    """Four layers of 256 features, which predict one of 1,000 tokens, with a batch of 8 x 128 and its labels."""
    layer = nn.TransformerEncoderLayer(256, 4, 1024, dropout, "gelu", batch_first=True, norm_first=True)
    layers = nn.TransformerEncoder(layer, 4, nn.LayerNorm(256), enable_nested_tensor=False)
    model = nn.Sequential(nn.Embedding(1000, 256), layers, nn.Linear(256, 1000), nn.Flatten(0, 1))
    return model, torch.randint(1000, (8, TOKENS)), torch.randint(1000, (8 * TOKENS,))


class _Block(nn.Module):
    def __init__(self, inputs, outputs, stride):
        super().__init__()
        self.main = nn.Sequential(*_normed(inputs, outputs, 3, stride), nn.ReLU(), *_normed(outputs, outputs, 3, 1))
        self.skip = nn.Sequential(*_normed(inputs, outputs, 1, stride)) if stride > 1 else nn.Identity()

    def forward(self, x):
        return torch.relu(self.main(x) + self.skip(x))


def _normed(inputs, outputs, size, stride):
    return nn.Conv2d(inputs, outputs, size, stride, size // 2, bias=False), nn.BatchNorm2d(outputs)


def resnet18():
    """With a batch of 8 images of 224 x 224, and their labels."""
    widths = 64, 64, 64, 128, 128, 256, 256, 512, 512
    blocks = [_Block(a, b, b // a) for a, b in itertools.pairwise(widths)]
    head = nn.AdaptiveAvgPool2d(1), nn.Flatten(), nn.Linear(512, 1000)
    model = nn.Sequential(*_normed(3, 64, 7, 2), nn.ReLU(), nn.MaxPool2d(3, 2, 1), *blocks, *head)
    return model, torch.randn(8, 3, 224, 224), torch.randint(1000, (8,))
