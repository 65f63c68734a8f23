"""These tests need PyTorch, and run in `make pytorch`. They download nothing."""

import pytest
import torch


@pytest.fixture(autouse=True)
def _fresh_compiler():
    torch._dynamo.reset()
    torch.manual_seed(0)
