"""Fit the Lotka-Volterra equations to counts of lynx and hares, from thousands of guesses at once.

The solver is adaptive, and written for one guess. `vmap` makes one kernel of it, and autograd goes
through that. The counts are the thousands of pelts that the Hudson's Bay Company bought in each
year from 1900 to 1920.
"""

import argparse
import time

import matplotlib.pyplot as plt
import torch

from batching import explain, vmap

torch.set_default_dtype(torch.float64)

# fmt: off
HARES = [30.0, 47.2, 70.2, 77.4, 36.3, 20.6, 18.1, 21.4, 22.0, 25.4, 27.1,
         40.3, 57.0, 76.6, 52.3, 19.5, 11.2, 7.6, 14.6, 16.2, 24.7]
LYNX = [4.0, 6.1, 9.8, 35.2, 59.4, 41.7, 19.0, 13.0, 8.3, 9.1, 7.4,
        8.0, 12.3, 19.5, 45.7, 51.1, 29.7, 15.8, 9.7, 10.1, 8.6]
# fmt: on
OBSERVED = torch.tensor([HARES, LYNX]).T.log()
NAMES = "births of hares", "predation", "deaths of lynx", "conversion", "hares", "lynx"
# The guesses are spread around these.
TYPICAL = torch.tensor([1.0, 0.05, 1.0, 0.05, 30.0, 4.0])
TOLERANCE = 1e-3


def slope(logs, rates):
    hares, lynx = logs.exp()
    return torch.stack([rates[0] - rates[1] * lynx, rates[3] * hares - rates[2]])


def solve(guess, interval, count):
    """The logarithms of both populations after each interval, by Bogacki and Shampine's method."""
    rates, logs = guess[:4].exp(), guess[4:]
    path, h = [logs], 0.1
    k1 = slope(logs, rates)
    for _ in range(count):
        left = interval
        while left > 0:
            step = min(h, left)
            k2 = slope(logs + step / 2 * k1, rates)
            k3 = slope(logs + 0.75 * step * k2, rates)
            end = logs + step / 9 * (2 * k1 + 3 * k2 + 4 * k3)
            k4 = slope(end, rates)
            error = (step / 72 * (6 * k2 + 8 * k3 - 5 * k1 - 9 * k4)).norm().item() / TOLERANCE
            if error <= 1:
                logs, k1, left = end, k4, left - step
            if error <= 1 and step < h:
                continue
            h = step * min(4.0, max(0.2, 0.9 * (error + 1e-10) ** (-1 / 3)))
        path.append(logs)
    return torch.stack(path)


def misfit(guess):
    return (solve(guess, 1.0, len(OBSERVED) - 1) - OBSERVED).square().mean()


def fit(guesses, steps):
    """Adam treats each element apart, so one optimiser serves all the guesses."""
    optimiser = torch.optim.Adam([guesses.requires_grad_()], lr=0.03)
    schedule = torch.optim.lr_scheduler.CosineAnnealingLR(optimiser, steps)
    start = time.perf_counter()
    for _ in range(steps):
        optimiser.zero_grad()
        vmap(misfit)(guesses).sum().backward()
        optimiser.step()
        schedule.step()
    return time.perf_counter() - start


def loop_seconds(guesses):
    """The time of one plain call with its gradient, which has to agree with the kernel's."""
    (slopes,) = torch.autograd.grad(vmap(misfit)(guesses).sum(), guesses)
    start = time.perf_counter()
    for n in range(8):
        guess = guesses[n].detach().requires_grad_()
        torch.testing.assert_close(torch.autograd.grad(misfit(guess), guess)[0], slopes[n])
    return (time.perf_counter() - start) / 8


def plot(best, others, file):
    years = torch.linspace(1900, 1920, 201)
    figure, axes = plt.subplots(2, sharex=True, figsize=(8, 5), layout="constrained")
    paths = vmap(solve, (0, None, None))(torch.cat([best[None], others]), 0.1, 200).exp()
    for n, (axis, name) in enumerate(zip(axes, ("Hares", "Lynx"))):
        axis.plot(years, paths[1:, :, n].T, color="0.8", linewidth=0.8)
        axis.plot(years, paths[0, :, n], label="the best fit")
        axis.plot(years[::10], OBSERVED[:, n].exp(), "ko", label="pelts")
        axis.set(ylabel=f"{name}, thousands", xticks=range(1900, 1921, 5))
    axes[0].legend(title="in grey, the runners-up", loc="upper right")
    figure.savefig(file, dpi=120)


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--guesses", type=int, default=4096)
    parser.add_argument("--steps", type=int, default=200)
    parser.add_argument("--plot", default="lynx_and_hares.png", help="the file to write")
    given = parser.parse_args()
    if given.guesses < 8 or given.steps < 1:
        parser.error("give at least 8 guesses and 1 step")
    torch.manual_seed(0)
    guesses = TYPICAL.log() + 0.5 * torch.randn(given.guesses, 6)
    print(explain(vmap(misfit), guesses))
    seconds = fit(guesses, given.steps)
    hours = loop_seconds(guesses) * given.guesses * given.steps / 3600
    print(f"\n{given.steps} steps of Adam from {given.guesses:,} guesses: {seconds:.1f} s.")
    print(f"A loop would take {hours:.1f} hours, going by 8 plain calls.")
    errors, order = vmap(misfit)(guesses := guesses.detach()).sqrt().sort()
    near = int((errors < 1.01 * errors[0]).sum())
    print(f"The best is off by {errors[0]:.3f} in the logarithm, and {near:,} are within 1% of it.")
    for name, value in zip(NAMES, guesses[order[0]].exp()):
        print(f"  {name:16}{value:.3g}")
    plot(guesses[order[0]], guesses[order[1:200]], given.plot)
    print(f"The plot is in {given.plot}.")


if __name__ == "__main__":
    main()
