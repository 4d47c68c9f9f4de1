"""Five ordinary models, each written as a class with 10 outputs, and made-up rows for them."""

import torch
from torch import Tensor, nn
from torch.nn import functional

TOKENS, LENGTH = 65, 32


class Tabular(nn.Module):
    def __init__(self) -> None:
        super().__init__()
        self.first, self.norm = nn.Linear(100, 64), nn.LayerNorm(64)
        self.dropout, self.second, self.head = nn.Dropout(0.1), nn.Linear(64, 64), nn.Linear(64, 10)

    def forward(self, rows: Tensor) -> Tensor:
        hidden = self.dropout(functional.relu(self.norm(self.first(rows))))
        return self.head(hidden + functional.relu(self.second(hidden)))


class LeNet(nn.Module):
    def __init__(self) -> None:
        super().__init__()
        self.conv1, self.conv2 = nn.Conv2d(3, 6, 5), nn.Conv2d(6, 16, 5)
        self.fc1, self.fc2, self.head = nn.Linear(400, 120), nn.Linear(120, 84), nn.Linear(84, 10)

    def forward(self, images: Tensor) -> Tensor:
        images = functional.max_pool2d(functional.relu(self.conv1(images)), 2)
        images = functional.max_pool2d(functional.relu(self.conv2(images)), 2)
        hidden = functional.relu(self.fc1(images.view(len(images), -1)))
        return self.head(functional.relu(self.fc2(hidden)))


def lenet_in_sequence() -> nn.Module:
    return nn.Sequential(
        *(nn.Conv2d(3, 6, 5), nn.ReLU(), nn.MaxPool2d(2)),
        *(nn.Conv2d(6, 16, 5), nn.ReLU(), nn.MaxPool2d(2), nn.Flatten()),
        *(nn.Linear(400, 120), nn.ReLU(), nn.Linear(120, 84), nn.ReLU(), nn.Linear(84, 10)),
    )


class Residual(nn.Module):
    def __init__(self, inputs: int, outputs: int) -> None:
        super().__init__()
        stride = outputs // inputs
        self.conv1 = nn.Conv2d(inputs, outputs, 3, stride, 1, bias=False)
        self.conv2 = nn.Conv2d(outputs, outputs, 3, 1, 1, bias=False)
        self.norm1, self.norm2 = nn.GroupNorm(4, outputs), nn.GroupNorm(4, outputs)
        self.skip = (
            nn.Conv2d(inputs, outputs, 1, stride, bias=False) if stride > 1 else nn.Identity()
        )

    def forward(self, images: Tensor) -> Tensor:
        changed = self.norm2(self.conv2(functional.relu(self.norm1(self.conv1(images)))))
        return functional.relu(changed + self.skip(images))


class ResNet(nn.Module):
    def __init__(self) -> None:
        super().__init__()
        self.stem, self.head = nn.Conv2d(3, 16, 3, 1, 1, bias=False), nn.Linear(64, 10)
        self.blocks = nn.ModuleList([Residual(16, 16), Residual(16, 32), Residual(32, 64)])

    def forward(self, images: Tensor) -> Tensor:
        images = functional.relu(self.stem(images))
        for block in self.blocks:
            images = block(images)
        return self.head(images.mean(dim=(2, 3)))


class Lstm(nn.Module):
    def __init__(self) -> None:
        super().__init__()
        self.embedding, self.head = nn.Embedding(TOKENS, 8), nn.Linear(128, 10)
        self.lstm = nn.LSTM(8, 128, batch_first=True)

    def forward(self, ids: Tensor) -> Tensor:
        return self.head(self.lstm(self.embedding(ids))[0][:, -1])


class Layer(nn.Module):
    def __init__(self) -> None:
        super().__init__()
        self.norm1, self.norm2 = nn.LayerNorm(64), nn.LayerNorm(64)
        self.mix, self.out = nn.Linear(64, 192), nn.Linear(64, 64)
        self.up, self.down = nn.Linear(64, 256), nn.Linear(256, 64)

    def forward(self, tokens: Tensor) -> Tensor:
        heads = self.mix(self.norm1(tokens)).unflatten(2, (3, 4, 16)).permute(2, 0, 3, 1, 4)
        seen = functional.scaled_dot_product_attention(*heads, is_causal=True)
        tokens = tokens + self.out(seen.transpose(1, 2).flatten(2))
        return tokens + self.down(functional.gelu(self.up(self.norm2(tokens))))


class Transformer(nn.Module):
    def __init__(self) -> None:
        super().__init__()
        self.embedding, self.head = nn.Embedding(TOKENS, 64), nn.Linear(64, 10)
        self.layers = nn.ModuleList([Layer(), Layer()])

    def forward(self, ids: Tensor) -> Tensor:
        tokens = self.embedding(ids)
        for layer in self.layers:
            tokens = layer(tokens)
        return self.head(tokens[:, -1])


MODELS = {
    "tabular": Tabular,
    "lenet": LeNet,
    "resnet": ResNet,
    "lstm": Lstm,
    "transformer": Transformer,
    "lenet as a Sequential": lenet_in_sequence,
}


def first_model(name: str) -> nn.Module:
    torch.manual_seed(0)
    return MODELS[name]()


def made_up_rows(name: str, clients: int, rows: int) -> tuple[Tensor, Tensor]:
    """Returns inputs and labels as [client, row, ...]."""
    torch.manual_seed(1)
    labels = torch.randint(10, (clients, rows))
    if name in ("lstm", "transformer"):
        return torch.randint(TOKENS, (clients, rows, LENGTH)), labels
    return torch.randn(clients, rows, *((100,) if name == "tabular" else (3, 32, 32))), labels
