"""What the generated programs call."""

import contextlib

import torch


def bend(u, t):
    if t > 0.23:
        return u * t.cos()
    return u - t


def first(u):
    for value in u:
        if value > 0.41:
            return value
    return u.mean()


def bump(u, i, t):
    u[i] = u[i] + t


def depth(i):
    return 0 if i <= 0 else 1 + depth(i - 1)


def evens(u):
    for j, value in enumerate(u):
        if j % 2 == 0 or value > 0.5:
            yield value


def twice(g, u):
    return g(g(u, u[0]), t=u[1])


def guarded(t):
    try:
        if t < -0.3:
            raise KeyError("low")
        return t * 2
    except KeyError:
        return -t


@contextlib.contextmanager
def scope(box):
    box.count += 1
    yield


class Base:
    def add(self, t):
        self.total = self.total + t


class Box(Base):
    def __init__(self, t):
        self.t, self.total, self.count, self.label = t, t[0] * 1, 0, "up"

    def add(self, t):
        if t > -0.4:
            super().add(t)

    def scaled(self, by):
        return self.t * by

    def __enter__(self):
        return self

    def __exit__(self, *error):
        self.count += 2


class Net(torch.nn.Module):
    def forward(self, u):
        return u.flip(0) if u.sum() > 0.1 else u * 0.5


net = torch.nn.Sequential(torch.nn.Tanh(), Net())
net[1].register_forward_hook(lambda module, given, u: u + 1 if u[0] > 0.2 else None)
