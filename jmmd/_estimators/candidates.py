"""Scoring candidates against one reference: one at a time, or a whole stack in one program."""

import functools
from collections.abc import Callable

import jax
from jax import Array

from jmmd._arrays import jax_settings, platform
from jmmd._call import Call
from jmmd._devices import Engine, axes_of, gathered, local
from jmmd._engine.blocks import XX
from jmmd._engine.choose import bind, frame_of
from jmmd._engine.gram import rows_of
from jmmd._engine.meshes import PerRow, along_stack, mapped, placed
from jmmd._engine.rounding import LostDigitsError
from jmmd._estimators.embedded import after_networks, through_networks
from jmmd._estimators.reference import against, sums_within
from jmmd._estimators.variance import Block, Estimate, blocks, with_stderr
from jmmd._kernels.base import Kernel
from jmmd._pytree import is_float
from jmmd._samples.labels import coded
from jmmd._samples.precision import without_masked
from jmmd._samples.sample import Sample, SampleLike
from jmmd._samples.validate import form_of
from jmmd._types import PyTree

_PAIRS_AT_ONCE = 2**22  # an accelerator scores small candidates together, up to so many pairs


def scorer(
    reference: Sample, kernel: Kernel, unbiased: bool, engine: Engine | None
) -> Callable[[str, SampleLike], Estimate]:
    """A function of a candidate's name and rows. What the reference alone decides is done here."""
    form, on_outputs = form_of(reference), after_networks(kernel)
    rows = through_networks("reference", reference, kernel, engine)
    reference_block, means = Call({"reference": rows}, [on_outputs], min_rows=2).run(
        _reference_block, engine, per_row=True
    )
    rows = without_masked(rows)
    means = PerRow(means.first(len(rows.points)))
    sums = None if unbiased else sums_within("reference", rows, on_outputs, engine)

    def score(name: str, candidate: SampleLike) -> Estimate:
        pair = {"reference": rows, name: through_networks(name, candidate, kernel, engine, form)}
        call = Call(pair, [on_outputs], min_rows=2)
        try:
            estimate = call.run_as_stored(_score, engine, reference_block, means)
        except LostDigitsError:
            estimate = call.run(with_stderr, engine)
        if sums is None:
            return estimate
        return estimate._replace(value=against(pair, sums, on_outputs, False, engine))

    return score


@jax_settings()
def score_stack(
    reference: Sample, stack: Sample, kernel: Kernel, unbiased: bool, engine: Engine
) -> Estimate:
    """Every candidate's score. If they are spread over a mesh, each device scores its own."""
    args = (*coded([without_masked(reference), stack]), kernel)
    over_stack = along_stack(engine, stack.points)
    if over_stack is None:
        return _score_each(engine, unbiased, *args)
    over_stack, args = placed(over_stack, args)
    return _score_on_mesh(over_stack, unbiased, *args)


@functools.partial(jax.jit, static_argnums=(0, 1))
def _score_on_mesh(engine: Engine, unbiased: bool, *args: PyTree) -> Estimate:
    def varying(leaf: Array) -> Array:
        return jax.lax.pcast(leaf, axes_of(engine), to="varying") if is_float(leaf) else leaf

    def on_device(reference: Sample, stack: Sample, kernel: Kernel) -> Estimate:
        # Devices take different branches, and a gradient must not be summed in one.
        reference, kernel = jax.tree.map(varying, (reference, kernel))
        estimates = _score_each(local(engine), unbiased, reference, stack, kernel)
        return jax.tree.map(functools.partial(gathered, engine), estimates)

    specs = jax.P(), jax.P(axes_of(engine)), jax.P()
    return mapped(engine.mesh, on_device, specs, jax.P(), args)


@functools.partial(jax.jit, static_argnums=(0, 1))
def _score_each(
    engine: Engine, unbiased: bool, reference: Sample, stack: Sample, kernel: Kernel
) -> Estimate:
    score = functools.partial(scorer(reference, kernel, unbiased, engine), "candidates")
    count, rows = stack.points.shape[:2]
    room = _PAIRS_AT_ONCE // (rows * max(rows, len(reference.points)))
    alone = platform() == "cpu" or kernel._any_shape() or engine.axis_name is not None
    # The batch divides the count, since a remainder would be compiled by itself.
    together = max(size for size in range(1, max(min(room, count), 1) + 1) if count % size == 0)
    return jax.lax.map(score, stack, batch_size=None if alone or together == 1 else together)


def _reference_block(engine: Engine, reference: Sample, kernel: Kernel) -> tuple[Block, PerRow]:
    gram = bind(engine, kernel, frame_of(engine, reference))
    (block,) = blocks(gram, rows_of(engine, reference), [XX])
    return block._replace(first=None, second=None), PerRow(block.first)


def _score(
    engine: Engine,
    reference_block: Block,
    means: PerRow,
    reference: Sample,
    candidate: Sample,
    kernel: Kernel,
) -> Estimate:
    return with_stderr(
        engine, reference, candidate, kernel, reference_block._replace(first=means.values)
    )
