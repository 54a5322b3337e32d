"""Other kinds of problem, in the form of `problems.PROBLEMS`.

They were written after the members and weights of `two_sample_test` were chosen. Keep them out
of any tuning. The exception is small-cluster, which led to the narrowest bandwidth.
"""

import numpy as np
from problems import Pair, Problem, gaussian
from sklearn.datasets import load_breast_cancer, load_diabetes

ROWS, WIDTH = 200, 10  # shared by most, which then share compilations

CANCER, DIABETES = load_breast_cancer(), load_diabetes()


def two_draws(rng: np.random.Generator, data: np.ndarray) -> Pair:
    rows = rng.permutation(data)
    return rows[:ROWS], rows[ROWS : 2 * ROWS]


def thinned(rng: np.random.Generator, data: np.ndarray, keep: np.ndarray, rows: int = ROWS) -> Pair:
    """Disjoint draws from real rows; each row enters the second with its chance in `keep`."""
    order = rng.permutation(len(data))
    rest = order[rows:][rng.random(len(data) - rows) < keep[order[rows:]]]
    return data[order[:rows]], data[rest[:rows]]


def heavier_tails(rng: np.random.Generator) -> Pair:
    """Student's t with 8 degrees of freedom, scaled to variance 1."""
    return rng.normal(size=(ROWS, WIDTH)), rng.standard_t(8, (ROWS, WIDTH)) * 0.75**0.5


def skewed_column(rng: np.random.Generator) -> Pair:
    x, y = gaussian(rng, ROWS, ROWS, WIDTH)
    y[:, 0] = (rng.gamma(2, size=ROWS) - 2) / 2**0.5
    return x, y


def small_cluster(rng: np.random.Generator) -> Pair:
    x, y = gaussian(rng, ROWS, ROWS, WIDTH)
    y[:12] = 0.5 + 0.3 * y[:12]
    return x, y


def counts(rng: np.random.Generator) -> Pair:
    """Poisson counts against overdispersed ones of the same mean."""
    return rng.poisson(2, (ROWS, WIDTH)), rng.poisson(rng.gamma(10, 0.2, (ROWS, WIDTH)))


def binary_rates(rng: np.random.Generator) -> Pair:
    rates = np.linspace(0.05, 0.5, WIDTH)
    return rng.random((ROWS, WIDTH)) < rates, rng.random((ROWS, WIDTH)) < 1.17 * rates


def parity(rng: np.random.Generator) -> Pair:
    """Three columns depend on each other, while each pair stays independent."""
    x, y = gaussian(rng, ROWS, ROWS, WIDTH)
    y[:, 2] = np.abs(y[:, 2]) * np.sign(y[:, 0] * y[:, 1])
    return x, y


def miscalibrated(rng: np.random.Generator) -> Pair:
    """Real tumour measurements, with the mean radius read 1% high."""
    x, y = two_draws(rng, CANCER.data[:, :WIDTH])
    y[:, 0] *= 1.01
    return x, y


UNSEEN: dict[str, Problem] = {
    "heavier-tails": heavier_tails,
    "skewed-column": skewed_column,
    "small-cluster": small_cluster,
    "overdispersion": counts,
    "binary-rates": binary_rates,
    "parity": parity,
    "miscalibrated": miscalibrated,
    "fewer-malignant": lambda r: thinned(
        r, CANCER.data[:, :WIDTH], np.where(CANCER.target, 1, 0.6)
    ),
    "fewer-ill": lambda r: thinned(
        r, DIABETES.data, np.where(DIABETES.target > 200, 0.45, 1), rows=150
    ),
}
