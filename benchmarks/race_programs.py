"""Three more plain programs. `make(n)` gives the function of one example, and its arguments."""

import torch

from benchmarks.algorithms_plain import ALGORITHMS


def runge_kutta(slope, u, h):
    k1 = slope(u)
    k2 = slope(u + h / 2 * k1)
    k3 = slope(u + h / 2 * k2)
    return u + h / 6 * (k1 + 2 * k2 + 2 * k3 + slope(u + h * k3))


def lorenz_field(stack, rho):
    def slope(u):
        x, y, z = u[0], u[1], u[2]
        return stack([10 * (y - x), x * (rho - z) - y, x * y - 8 / 3 * z])

    return slope


def lorenz(n):
    """A parameter sweep with 1,000 fixed steps: a long loop and no branch."""

    def plain(rho):
        u = torch.tensor([1.0, 0.0, 0.0])
        for _ in range(1000):
            u = runge_kutta(lorenz_field(torch.stack, rho), u, 0.001)
        return u

    return plain, (torch.linspace(0, 21, n),)


def escape_time(n):
    """Python floats alone, and from 1 to 300 rounds."""

    def plain(c):
        a, b = c.tolist()
        x = y = 0.0
        for count in range(300):
            x, y = x * x - y * y + a, 2 * x * y + b
            if x * x + y * y > 4:
                return count
        return -1

    return plain, (torch.rand(n, 2) * torch.tensor([3.0, 2.4]) - torch.tensor([2.0, 1.2]),)


def walk(n):
    """Normal steps up to a barrier, so the draws decide how many there are."""

    def plain(x):
        steps = 0
        while x.abs() < 1:
            x, steps = x + 0.1 * torch.randn(()), steps + 1
        return steps

    return plain, (torch.zeros(n),)


PROGRAMS = {
    **{
        name: lambda n, name=name: ALGORITHMS[name](n)[::2]
        for name in ("adaptive_ode", "bisection", "line_search", "metropolis", "kalman_with_gaps")
    },
    "lorenz": lorenz,
    "escape_time": escape_time,
}
