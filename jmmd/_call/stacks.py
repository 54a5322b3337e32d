"""Choosing how to score a stack of samples against one reference."""

import jax

from jmmd._arrays import jax_settings, to_host, tracing
from jmmd._call.float64 import are_readable, needs_float64
from jmmd._call.programs import runs_on_cpu
from jmmd._formulas.interface import AbstractKernel
from jmmd._samples.buckets import unstacked
from jmmd._samples.integers import changes_integers
from jmmd._samples.sample import Sample
from jmmd._samples.validate import form_of, validate


@jax_settings()
def suits_one_program(reference: Sample, stack: Sample, kernel: AbstractKernel) -> bool:
    """Whether to score the stack in one program, and not by a `Call` for each candidate.

    A plain call on a CPU compiles nothing for each, and only a `Call` can name a bad candidate
    under a transformation, or go over to float64.
    """
    if not are_readable(stack):
        return True
    if not tracing() and runs_on_cpu((reference, stack)):
        return False
    if tracing():  # whose result cannot be searched for bad candidates
        try:
            validate(dict(unstacked(to_host(stack), "candidates")), any_shape=True, min_rows=2)
        except ValueError:
            return False
    if kernel._any_shape() or not are_readable(reference):
        return not changes_integers(stack.points)
    with jax.core.eval_context():
        pooled = jax.tree.map(lambda array: array.reshape(-1, *array.shape[2:]), stack)
        reference = reference._replace(points=reference.points.reshape(len(reference.points), -1))
    (shape, _, _), (reference_shape, _, _) = form_of(pooled), form_of(reference)
    return shape != reference_shape or not needs_float64([reference, pooled], [kernel])
