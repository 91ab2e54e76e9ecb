"""Published models with stub networks, so that the expected ensemble outputs can be computed by hand."""

from pkgutil import resolve_name

import pytest
import torch
from dmgbench.solutions.weights import Architecture
from torch import nn

from dmgbench.core.model_metadata import ModelSpec
from dmgbench.models.catalog import MODELS


class TinyNetwork(nn.Module):
    def __init__(self):
        super().__init__()
        self.layers = nn.Sequential(nn.Conv2d(3, 2, 1, bias=False), nn.BatchNorm2d(2))

    def forward(self, pre, post):
        return self.layers(pre)


@pytest.fixture
def tiny_model_loader(monkeypatch):
    """A function that loads a published model with a `TinyNetwork`, under the key prefix `upstream`, per member."""

    def load_tiny_model(name, **options):
        solution_class = resolve_name(MODELS[name].loader)
        architecture = Architecture(
            TinyNetwork, [(r"^layers\.", "upstream.")], ignored_key_prefixes=("training_only.",)
        )
        monkeypatch.setattr(solution_class, "architectures", dict.fromkeys(solution_class.architectures, architecture))
        return MODELS[name].load(ModelSpec(name, device="cpu", **{"precision": "fp32"} | options))

    return load_tiny_model


@pytest.fixture
def stub_model_factory(tiny_model_loader):
    """A function that builds a published model whose networks call `stub_forward(member, *images)`."""

    def build_stub_model(name, stub_forward, **options):
        model = tiny_model_loader(name, allow_random_weights=True, **options)
        model.networks = {
            member: lambda *images, member=member: stub_forward(member, *images) for member in model.networks
        }
        return model

    return build_stub_model


@pytest.fixture
def logit_broadcaster():
    """A function that broadcasts a logit vector to every pixel of a batch."""
    return lambda logits, images: torch.as_tensor(logits)[None, :, None, None].expand(
        len(images), -1, *images.shape[2:]
    )
