"""The exact test with one kernel."""

import jax
from jax import Array

from jmmd._call import Call, Given, optional
from jmmd._checks import check_key, keyed
from jmmd._designs.bundles import Pool, pooled
from jmmd._devices import Engine
from jmmd._engine.choose import bind, frame_of
from jmmd._engine.gram import rows_of
from jmmd._hypothesis.lone import is_one_against_many, one_against_many
from jmmd._hypothesis.results import TestResult, check_permutations, ranked
from jmmd._hypothesis.results import TunedTestResult as TunedTestResult  # pickles name this path
from jmmd._hypothesis.statistics import relabelled
from jmmd._kernels.base import Kernel
from jmmd._kernels.radial import RBF
from jmmd._numerics import nan_along_with
from jmmd._samples.label_arrays import DESIGNS
from jmmd._samples.sample import Sample, SampleLike, as_sample
from jmmd._scales import MEDIAN_ROWS, median_of


@keyed
def permutation_test(
    key: Array,
    x: SampleLike,
    y: SampleLike,
    kernel: Kernel | None = None,
    *,
    num_permutations: int = 999,
    engine: Engine | None = None,
) -> TestResult:
    """An exact test of whether two samples come from one distribution.

        p = (1 + number of relabellings with MMD² at least the observed one) / (1 + B)

    B is `num_permutations`, and MMD² is unbiased. The kernel must not have been chosen by looking
    at which row is in which sample; `tuned_test` does that safely. The default is `RBF` at the
    median distance. Rows must be independent, unless they are in a `Sample` with groups or strata.

    Large samples are relabelled in random bundles of rows, so a p-value costs little more than its
    statistic. One row can be tested against n others, such as an observation against simulations.
    The statistic is then the biased MMD², and the n + 1 labellings are all used.

    Returns:
        A `TestResult`, whose `statistic` is that MMD².

    Examples:
        >>> x = np.arange(20) / 10
        >>> result = jmmd.permutation_test(jax.random.key(0), x, x + 50, num_permutations=99)
        >>> print(f"{result.pvalue:.2f}", result.reject())
        0.01 True

    References:
        Hemerik and Goeman (2018), Exact Testing with Random Permutations.
    """
    size = check_permutations(num_permutations)
    named = {"x": as_sample(x, "x"), "y": as_sample(y, "y")}
    if is_one_against_many(named, engine):
        call = Call(named, optional(kernel), relabelled=True)
        return call.run(one_against_many, engine, check_key(key), rows=sum(call.all_rows(engine)))
    call = Call(named, optional(kernel), min_rows=2, relabelled=True, designs=DESIGNS)
    return call.run(_permutation_test, engine, check_key(key), size=size)


def one_kernel_outcome(engine: Engine, pool: Pool, kernel: Kernel) -> tuple[Array, Array, Array]:
    """The unbiased MMD², its p-value and its null distribution."""
    statistics = relabelled(engine, pool, [kernel])
    return ranked(statistics.mmd2[0], statistics.tolerance[0])


def _permutation_test(
    engine: Engine, key: Array, x: Sample, y: Sample, kernel: Kernel | None = None, *, size: int
) -> TestResult:
    pool = pooled(engine, key, x, y, size)
    is_default = kernel is None
    kernel = kernel or RBF(median_of(engine, pool.head(engine, MEDIAN_ROWS), [pool.rows]))
    outcome = one_kernel_outcome(engine, pool, kernel)
    if not kernel._is_bounded() and x.strata is None:
        gram = bind(engine, kernel, frame_of(engine, x, y))
        checked = gram.summand.checked(outcome[0], rows_of(engine, x, y), True)
        outcome = jax.tree.map(lambda field: nan_along_with(checked, field), outcome)
    return TestResult(*outcome, kernel if is_default else Given(0), rows_left_out=pool.left_out)
