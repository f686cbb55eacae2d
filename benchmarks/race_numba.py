"""Three of the programs as Numba needs them: in scalars, with a loop over the examples."""

import math

import numba
import numpy as np


@numba.njit
def bisection(targets):
    roots = np.empty_like(targets)
    for n, a in enumerate(targets):
        low, high = 0.0, a
        while high - low > 1e-8:
            middle = (low + high) / 2
            if middle * math.exp(middle) - a > 0:
                high = middle
            else:
                low = middle
        roots[n] = low
    return roots


@numba.njit
def _slope(x, y, z, rho):
    return 10 * (y - x), x * (rho - z) - y, x * y - 8 / 3 * z


@numba.njit
def lorenz(rhos):
    ends, h = np.empty((len(rhos), 3)), 0.001
    for n, rho in enumerate(rhos):
        x, y, z = 1.0, 0.0, 0.0
        for _ in range(1000):
            a = _slope(x, y, z, rho)
            b = _slope(x + h / 2 * a[0], y + h / 2 * a[1], z + h / 2 * a[2], rho)
            c = _slope(x + h / 2 * b[0], y + h / 2 * b[1], z + h / 2 * b[2], rho)
            d = _slope(x + h * c[0], y + h * c[1], z + h * c[2], rho)
            x += h / 6 * (a[0] + 2 * b[0] + 2 * c[0] + d[0])
            y += h / 6 * (a[1] + 2 * b[1] + 2 * c[1] + d[1])
            z += h / 6 * (a[2] + 2 * b[2] + 2 * c[2] + d[2])
        ends[n] = x, y, z
    return ends


@numba.njit
def escape_time(points):
    counts = np.full(len(points), -1)
    for n in range(len(points)):
        a, b = points[n, 0], points[n, 1]
        x = y = 0.0
        for count in range(300):
            x, y = x * x - y * y + a, 2 * x * y + b
            if x * x + y * y > 4:
                counts[n] = count
                break
    return counts


REWRITTEN = {"bisection": bisection, "lorenz": lorenz, "escape_time": escape_time}
