"""The two public optimisers, and whether what they found is more than noise."""

from jax import Array

from jmmd import _random
from jmmd._arrays import any_in_batch, cond, stop_gradient
from jmmd._call import Call
from jmmd._designs.selection import capacity, shuffle
from jmmd._devices import Engine
from jmmd._kernels.base import Kernel
from jmmd._optimize.holdout import Holdout, holdout
from jmmd._optimize.parameters import count_of, learned
from jmmd._optimize.search import Optimum, Settings, learn, search_settings
from jmmd._optimize.step import Optimizer
from jmmd._pytree import Frozen
from jmmd._samples.sample import Sample, SampleLike
from jmmd._scales import fixed_order
from jmmd._types import MaybeNone, PyTree, SomeKernel

# Proxies that noise passes in about one draw of twenty: the best over one parameter, and the best
# on validation rows. The last is passed in about one of a hundred.
_SIGNAL, _VALIDATED_SIGNAL, _CLEAR_SIGNAL = 1.6, 1.3, 2.2


class History(Frozen):
    """The optimiser's path, which has no gradient. `optimize_kernel` fills the first field only.

    Attributes:
        power_proxy: `(starts, num_steps + 1)`: at each start and after each step, on that step's
            batch. Once an ascent has stopped, its last value repeats.
        sigma: The bandwidths there, with a last axis of features if `ard`.
        scan_sigma: The bandwidths that were scanned for starts; with `ard`, as multiples of each
            column's spread.
        scan_power_proxy: The proxy at those.
    """

    power_proxy: Array
    sigma: Array | None = None
    scan_sigma: Array | None = None
    scan_power_proxy: Array | None = None


class Optimization(Frozen):
    """A learned kernel.

    Attributes:
        kernel: The best kernel found.
        power_proxy: Its proxy on the rows it was learned from, or on one batch of them. This is
            optimistic: use `tuned_test` for a p-value.
        history: A `History`.
        converged: Whether the proxy's slope fell to nothing, or to the noise of minibatches, or the
            validation rows stopped the ascent. If not, raise `num_steps`.
            By default that leaves under 0.02% of the proxy to gain, and with your own `optimizer`
            or `num_steps` under 0.5%.
        found_signal: Whether the kernel sees more than it would in two samples of one
            distribution. A kernel with several parameters is learned again on half of the rows and
            judged on the rest, unless its start was clear or there are validation rows.
        validation_proxy: The kernel's proxy on the validation rows, if there were any.
    """

    kernel: SomeKernel
    power_proxy: Array
    history: History
    converged: Array | MaybeNone = None
    found_signal: Array | MaybeNone = None
    validation_proxy: Array | None = None


def optimize_bandwidth(
    x: SampleLike,
    y: SampleLike,
    *,
    ard: bool = False,
    optimizer: Optimizer | None = None,
    num_steps: int | None = None,
    batch_size: int | None = None,
    key: Array | None = None,
    engine: Engine | None = None,
) -> Optimization:
    """The RBF kernel that tells two samples apart best.

        sigma = argmax power_proxy(x, y, RBF(sigma))

    It scans sigma across the data's own distances, then climbs `power_proxy` from the best peaks.
    The result scales with the data's unit. Do not test on the same rows: `tuned_test` does that
    safely.

    The result's `kernel` and `power_proxy` have the derivative of the peak itself, whatever the
    steps that found it. With minibatches that is the peak of one fixed batch. To hold the bandwidth
    still in a loss, pass the rows through `jax.lax.stop_gradient` first.

    Args:
        x: Rows or a `Sample`.
        y: The other sample, with the same features.
        ard: Learn one sigma per feature. The result then scales with each column's unit.
        optimizer: Any optax optimiser. It sees 3 + log(sigma / start), and moves that by at most 1
            in a step. By default the steps are Newton's, or Adam's on fresh minibatches.
        num_steps: The most steps from each start: by default 30 of Newton's, or 15 of an
            optimiser's. With `ard` they are 100 and 40.
        batch_size: Rows per side in each step, 1024 by default. Giving it needs a `key`.
        key: Draws a fresh minibatch for each step, if a sample is larger than a batch. With no key,
            all steps use one batch, in the fixed order of `jax.random.key(0)`.
        engine: How the sums are run.

    Returns:
        An `Optimization`, whose `kernel` is an `RBF`.

    Examples:
        >>> x, y = np.random.default_rng(0).normal(size=(2, 200))
        >>> bool(jmmd.optimize_bandwidth(x, 2 * y).power_proxy > 3)
        True

    References:
        Sutherland and others (2017), Generative Models and Model Criticism via Optimized Maximum
        Mean Discrepancy.
    """
    call = Call({"x": x, "y": y}, min_rows=2)
    options = search_settings(key, None, ard, optimizer, num_steps, batch_size)
    key = fixed_order() if key is None else key
    return call.run(_optimize, engine, key, options=options.for_rows(max(call.all_rows(engine))))


def optimize_kernel(
    x: SampleLike,
    y: SampleLike,
    kernel: Kernel,
    *,
    trainable: PyTree = None,
    validation_fraction: float | None = None,
    optimizer: Optimizer | None = None,
    num_steps: int | None = None,
    batch_size: int | None = None,
    key: Array | None = None,
    engine: Engine | None = None,
) -> Optimization:
    """Climb `power_proxy` from `kernel`, until it converges or for 100 steps.

        θ ← θ + optimizer(∇θ power_proxy(x, y, kernel(θ)))

    Bandwidths, weights and the like move on a log scale, so they stay positive; so does a
    parameter of your own kernel if it starts as a positive number or vector. `Deep.params` move
    freely. Landmarks, random frequencies and batch statistics stay. The ascent is local, so start
    sigma near the data's distances. A step that gives NaN is never the result.

    Newton's steps finish the ascent, unless your own `optimizer` or `num_steps` left it far from
    the top, and the result has the derivative of that peak. A network has no single peak. With one,
    with validation rows or with over 1024 parameters, the derivative is that of the steps taken.

    Args:
        x: Rows or a `Sample`.
        y: The other sample, with the same features.
        kernel: The start.
        trainable: What may move: the kernel's tree with a boolean for any part, such as
            `Deep(apply_fn, False, True)`, or a dict by field name, such as `{"params": False}`.
        validation_fraction: The share of each sample, drawn by `key`, that is only used to judge
            the steps. The result is the best kernel there, and ten steps with no better one end
            the ascent. Give it for a `Deep` kernel, which can otherwise fit any noise.
        optimizer: Any optax optimiser, or by default Adam. A step on a log scale is at most 1.
        num_steps: The most steps of the optimiser.
        batch_size: Rows per side in each step, 1024 by default. Giving it needs a `key`.
        key: Draws the validation rows, and a fresh minibatch for each step if a sample is larger
            than a batch. With no key, those come in a fixed order and all steps use one batch.
        engine: How the sums are run.

    Returns:
        An `Optimization`, whose `kernel` has the structure and dtypes of the one given.

    Examples:
        >>> x, y = np.random.default_rng(0).normal(size=(2, 200))
        >>> bool(jmmd.optimize_kernel(x, 2 * y, jmmd.RBF(9.0)).kernel.sigma < 3)
        True

    References:
        Liu and others (2020), Learning Deep Kernels for Non-Parametric Two-Sample Tests.
    """
    call = Call({"x": x, "y": y}, [kernel], min_rows=2)
    options = search_settings(key, kernel, False, optimizer, num_steps, batch_size, trainable)
    rows, aside = max(call.all_rows(engine)), None
    if validation_fraction is not None:
        aside = holdout(call, engine, validation_fraction, "validation_fraction", "Leave it out.")
        rows -= aside.share(rows)
    key = fixed_order() if key is None else key
    return call.run(_optimize, engine, key, options=options.for_rows(rows), aside=aside)


def _optimize(
    engine: Engine,
    key: Array,
    x: Sample,
    y: Sample,
    kernel: Kernel | None = None,
    *,
    options: Settings,
    aside: Holdout | None = None,
) -> Optimization:
    def validated(aside: Holdout, x: Sample, y: Sample, start: Kernel | None) -> Optimum:
        x_key, y_key = _random.split(_random.fold_in(key, 1))
        shuffled = shuffle(engine, x_key, x), shuffle(engine, y_key, y)
        training, validation = aside.parts(engine, x_key, *shuffled)
        return learn(engine, key, training, start, options, validation)

    def passes_on_half() -> Array:
        return validated(Holdout(0.5), *stop_gradient((x, y, kernel))).merit > _VALIDATED_SIGNAL

    best = validated(aside, x, y, kernel) if aside else learn(engine, key, [x, y], kernel, options)
    signal = best.merit > (_VALIDATED_SIGNAL if aside else _SIGNAL)
    if not aside and count_of(options.rules, best.kernel) > 1:  # which can be fitted to noise
        clear = best.values[:, 0].max() > _CLEAR_SIGNAL  # before any step
        if min(capacity(engine, x), capacity(engine, y)) < 4:  # too few rows to halve
            signal = clear
        else:
            unclear = signal & ~clear
            signal = cond(
                any_in_batch(unclear), lambda: clear | (unclear & passes_on_half()), lambda: clear
            )
    return Optimization(
        kernel=best.kernel if kernel is None else learned(options.rules, best.kernel),
        power_proxy=best.value,
        history=History(best.values, best.sigmas, best.scan_sigmas, best.scan_values),
        converged=best.converged,
        found_signal=signal,
        validation_proxy=best.merit if aside else None,
    )
