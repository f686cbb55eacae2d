"""Small models that use parameters in every way that has its own kind of term."""

import torch
import torch.nn.functional as F
from torch import nn

from tests.gradients.loop import wavy


class Tied(nn.Module):
    def __init__(self):
        super().__init__()
        self.embed, self.norm = nn.Embedding(70, 40, padding_idx=0), nn.LayerNorm(40)
        self.twice, self.unused = nn.Linear(40, 40), nn.Linear(2, 3)
        self.positions, self.scale = nn.Embedding(9, 40), nn.Parameter(torch.tensor(0.3))

    def forward(self, ids):
        x = self.embed(ids) + self.positions(torch.arange(ids.shape[1]))
        x = self.twice(self.twice(self.norm(x)).tanh()) * self.scale
        return F.linear(x, self.embed.weight)


class Mixed(nn.Module):
    """Slices, a transpose and weight decay of one parameter, attention and a recurrence."""

    def __init__(self):
        super().__init__()
        self.weight = nn.Parameter(torch.randn(48, 32) / 6)
        self.attention = nn.MultiheadAttention(32, 2, batch_first=True)
        self.lstm = nn.LSTM(32, 24, batch_first=True)

    def forward(self, x):
        y = (x @ self.weight.T).tanh() @ self.weight + F.linear(x, self.weight[8:40])
        return self.lstm(self.attention(x, y, y)[0])[0], self.weight.square().mean()


class Branching(nn.Module):
    def __init__(self):
        super().__init__()
        self.first, self.second = nn.Linear(32, 40), nn.Linear(32, 24)

    def forward(self, x):
        return self.first(x[:, :1]) if x[0, 0, 0] > 0 else self.second(x)


class Experts(nn.Module):
    def __init__(self):
        super().__init__()
        self.weights = nn.Parameter(torch.randn(3, 32, 16) / 6)

    def forward(self, x):
        ends = (x[0, :, :1] < torch.tensor([-0.4, 0.4, 9])).sum(0, dtype=torch.int32)
        return F.grouped_mm(x[0], self.weights, offs=ends)


def convolutions():
    first, last = nn.Conv1d(32, 48, 3, padding=1, groups=2), nn.ConvTranspose1d(48, 20, 2, 2)
    return nn.Sequential(Transpose(), first, nn.Tanh(), last)


class Transpose(nn.Module):
    def forward(self, x):
        return x.mT


def mlp():
    return nn.Sequential(Mean(), nn.Linear(32, 300), nn.Tanh(), nn.Linear(300, 90))


class Mean(nn.Module):
    def forward(self, x):
        return x.mean(1)


MODELS = {make.__name__: make for make in (Tied, Mixed, Branching, Experts, convolutions, mlp)}


def made(name):
    """The model, its loss, and a function from a size and a length to a batch."""
    model = MODELS[name]()

    def batch(size, length):
        return (
            torch.randint(12, (size, length)) if name == "Tied" else torch.randn(size, length, 32)
        )

    return model, wavy(model), batch
