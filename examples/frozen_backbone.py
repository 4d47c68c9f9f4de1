"""Trains a private head on a frozen ResNet-18. It needs `transformers`, and downloads 47 MB."""

import torch
from torch import nn
from torch.nn import functional
from transformers import AutoModel

import fedpriv


class Backbone(nn.Module):
    """Maps grey images to features of length 1."""

    def __init__(self):
        super().__init__()
        self.resnet = AutoModel.from_pretrained("microsoft/resnet-18")
        # ImageNet's statistics, which are public.
        self.register_buffer("mean", torch.tensor([0.485, 0.456, 0.406]).view(3, 1, 1))
        self.register_buffer("std", torch.tensor([0.229, 0.224, 0.225]).view(3, 1, 1))

    def forward(self, images):
        colour = (functional.interpolate(images, size=64, mode="bilinear") - self.mean) / self.std
        return functional.normalize(self.resnet(colour).pooler_output.flatten(1))


def make_model(classes):
    head = nn.Linear(512, classes)
    nn.init.zeros_(head.weight)
    return nn.Sequential(Backbone().requires_grad_(False), head)


run = fedpriv.run(
    {
        "rounds": 30,
        "data": {"name": "fashion-mnist-12k", "clients": 10},
        "model": make_model,
        "training": {"learning_rate": 8.0, "batch_size": 100, "steps": 5},
        "privacy": {"mode": "local", "unit": "record", "epsilon": 4.0, "clip_norm": 1.0},
    }
)
print(run)
