"""The `Kernel` class and its algebra."""

import dataclasses
from collections.abc import Callable
from typing import Self

import jax.numpy as jnp
import numpy as np
from jax import Array
from jax.tree_util import Partial

from jmmd._arrays import xp
from jmmd._formulas.interface import AbstractKernel, map_kernels
from jmmd._formulas.planning import plan_for
from jmmd._formulas.plans import (
    Frame,
    Plan,
    apply_each,
    filled_tile,
    plain_plan,
    product_plan,
    scaled_plan,
    sum_plan,
    times,
    unchanged,
)
from jmmd._formulas.terms import Formula, Term
from jmmd._kernels.matrix import gram_matrix
from jmmd._pytree import is_traced
from jmmd._samples.precision import Extent
from jmmd._samples.sample import SampleLike, as_array
from jmmd._types import Real

# Field metadata: the values that a parameter may take, and how the optimiser moves it.
POSITIVE = {"range": "positive", "step": "scale"}
NON_NEGATIVE = {"range": "non-negative", "step": "scale"}
FREE = {"step": "add"}
FIXED = {"step": "none"}
_LEAST_WEIGHT = 1e-24


class Kernel(AbstractKernel):
    """A symmetric, positive semi-definite function of two rows, and an immutable pytree.

    `kernel(x, y)` is the Gram matrix of two samples. So `kernel(x[0], x[1])` reads each row as a
    sample of one feature: for one pair of rows, write `kernel(x[:1], x[1:2])[0, 0]`.

    Kernels combine as `k1 + k2`, `k1 * k2`, `0.5 * k`, `k / 3` and `k + 0.1`.

    To add one, declare its parameters and write `__call__` for two matrices of rows. Mark a field
    that is not an array with `dataclasses.field(metadata={"static": True})`.

    Examples:
        >>> class Cauchy(jmmd.Kernel):
        ...     sigma: float
        ...
        ...     def __call__(self, x, y):
        ...         return 1 / (1 + jnp.sum(((x[:, None] - y) / self.sigma) ** 2, axis=-1))
        >>> print(f"{jmmd.mmd2([0.0], [1.0], Cauchy(1.0)):.1f}")
        1.0

    References:
        Rasmussen and Williams (2006), Gaussian Processes for Machine Learning, chapter 4.
    """

    __array_ufunc__ = None  # so that a NumPy number times a kernel reaches __rmul__

    def __init_subclass__(cls) -> None:
        super().__init_subclass__()
        # The engine would use the parent's plan, and ignore the new formula.
        if "__call__" in vars(cls) and cls._plan is not Kernel._plan:
            raise TypeError(
                f"{cls.__name__} overrides __call__ of a built-in kernel. Subclass jmmd.Kernel "
                "instead, and keep the built-in one as a field."
            )

    def __post_init__(self) -> None:
        for field in getattr(self, "__dataclass_fields__", {}).values():
            if field.type in (float, "float") and type(getattr(self, field.name, None)) is int:
                setattr(self, field.name, float(getattr(self, field.name)))  # or it has no gradient
        for name, value, _ in self._ranged():
            value = as_array(value, name)
            if not jnp.issubdtype(value.dtype, jnp.floating):
                value = value.astype(float)
            is_number = type(value) is np.ndarray and not value.ndim
            setattr(self, name, value.item() if is_number else value)
        self._check_values()

    def __call__(self, x: SampleLike, y: SampleLike) -> Array:
        """The Gram matrix, `(len(x), len(y))`. A vector is so many rows of one feature."""
        if type(self)._plan is Kernel._plan:
            raise TypeError(f"{type(self).__name__} needs a __call__(self, x, y) method.")
        return gram_matrix(self, x, y)

    def __add__(self, other: "Kernel | Real") -> "Kernel":
        if other is None:
            return NotImplemented
        other = other if isinstance(other, Kernel) else Constant(other)
        terms = (k.terms if isinstance(k, Sum) else (k,) for k in (self, other))
        return Sum(sum(terms, ()))

    def __radd__(self, other: "Kernel | Real") -> "Kernel":
        return self if isinstance(other, int) and other == 0 else self + other  # for sum()

    def __mul__(self, other: "Kernel | Real") -> "Kernel":
        return Product(self, other) if isinstance(other, Kernel) else Scaled(other, self)

    __rmul__ = __mul__

    def __truediv__(self, other: "Kernel | Real") -> "Kernel":
        if isinstance(other, Kernel):
            raise TypeError("A quotient of kernels is no kernel. Divide by a positive number.")
        divisor = as_array(other, "The divisor")
        with np.errstate(divide="ignore"):
            return Scaled(1.0 / divisor.astype(np.result_type(divisor.dtype, np.float32)), self)

    def _plan(self, frame: Frame, levelled: bool) -> Plan:
        return plain_plan(Partial(unchanged), Partial(_call, self), frame, levelled)


class BuiltIn(Kernel):
    """A kernel that gives its `_terms`, and that padded columns leave alone."""

    _plan = AbstractKernel._plan

    def _needs_jax(self) -> bool:
        return False

    def _widened(self, columns: int, width: int) -> Self:
        return self


class _Combination(Kernel):
    """A kernel made of others on the same rows."""

    def _terms(self) -> list[Term] | None:
        match self._formulas():
            case [Formula(None, terms)]:
                return terms
        return None

    def _formulas(self) -> list[Formula] | None:
        return None

    def _needs_jax(self) -> bool:
        return any(part._needs_jax() for part in self._parts())

    def _widened(self, columns: int, width: int) -> Self | None:
        return self._with_parts(lambda part: part._widened(columns, width))

    def _shifted(self, centre: np.ndarray) -> Self | None:
        return self._with_parts(lambda part: part._shifted(centre))

    def _is_bounded(self) -> bool:
        return all(part._is_bounded() for part in self._parts())

    def _any_shape(self) -> bool:
        return any(part._any_shape() for part in self._parts())

    def _float32_fails(self, extent: Extent) -> bool:
        return any(part._float32_fails(extent) for part in self._parts())

    def _with_parts(self, change: Callable[[Kernel], AbstractKernel | None]) -> Self | None:
        made = self._replace(**map_kernels(change, vars(self)))
        return made if len(made._parts()) == len(self._parts()) else None


class Sum(_Combination):
    """`k1 + k2 + ...`"""

    terms: tuple[Kernel, ...]

    def _formulas(self) -> list[Formula] | None:
        by_part = [part._formulas() for part in self.terms]
        if None in by_part:
            return None
        formulas = [formula for of_part in by_part for formula in of_part or []]
        plain = [term for embed, terms in formulas if embed is None for term in terms]
        mapped = [formula for formula in formulas if formula.embed is not None]
        return [Formula(None, plain), *mapped] if plain else mapped

    def _plan(self, frame: Frame, levelled: bool) -> Plan:
        by_part = [(part, part._terms()) for part in self.terms]
        plans = [part._plan(frame, levelled) for part, terms in by_part if terms is None]
        if plain := [term for _, terms in by_part for term in terms or []]:
            plans.append(plan_for(plain, frame, levelled))
        return sum_plan(plans)

    def _has_features(self) -> bool:
        return all(term._has_features() for term in self.terms)

    def _features(self, frame: Frame) -> Partial:
        return Partial(_side_by_side, [term._features(frame) for term in self.terms])

    def _turn(self, old: Frame, new: Frame) -> Callable[[Array], Array]:
        ends = np.cumsum([term._features(new)(new.probe).shape[1] for term in self.terms])[:-1]

        def turn(phi: Array) -> Array:
            parts = zip(self.terms, xp.split(phi, ends, axis=-1), strict=True)
            return xp.concatenate([term._turn(old, new)(part) for term, part in parts], axis=-1)

        return turn


class Product(_Combination):
    """`left * right`"""

    left: Kernel
    right: Kernel

    def __post_init__(self) -> None:
        if not self._definite():
            raise ValueError(
                "Energy is only conditionally positive definite, so a product with it is no "
                "kernel. Add it to the other kernel instead, or use Matern(sigma, nu=0.5)."
            )

    def _plan(self, frame: Frame, levelled: bool) -> Plan:
        frame = dataclasses.replace(frame, centred=False)
        return product_plan(self.left._plan(frame, levelled), self.right._plan(frame, levelled))


class Scaled(_Combination):
    """`weight * kernel`"""

    weight: Real = dataclasses.field(metadata=NON_NEGATIVE)
    kernel: Kernel = dataclasses.field()

    def _formulas(self) -> list[Formula] | None:
        def weighted(terms: list[Term]) -> list[Term]:
            return [term._replace(weight=term.weighted(self.weight)) for term in terms]

        formulas = self.kernel._formulas()
        return formulas and [Formula(embed, weighted(terms)) for embed, terms in formulas]

    def _plan(self, frame: Frame, levelled: bool) -> Plan:
        return scaled_plan(self.weight, self.kernel._plan(frame, levelled))

    def _has_features(self) -> bool:
        return self.kernel._has_features()

    def _features(self, frame: Frame) -> Partial:
        return Partial(times, root_of(self.weight), self.kernel._features(frame))

    def _turn(self, old: Frame, new: Frame) -> Callable[[Array], Array]:
        return self.kernel._turn(old, new)


class Constant(BuiltIn):
    """The number in `kernel + 0.1`. It changes MMD only within a product."""

    constant: Real = dataclasses.field(metadata=NON_NEGATIVE)

    def _terms(self) -> list[Term]:
        return [Term("constant", weight=self.constant)]

    def _has_features(self) -> bool:
        return True

    def _features(self, frame: Frame) -> Partial:
        return Partial(filled_tile, root_of(self.constant), b=(None,))  # one column

    def _shifted(self, centre: np.ndarray) -> Self:
        return self

    def _float32_fails(self, extent: Extent) -> bool:
        return False


def root_of(weight: Real) -> Array:
    """The factor of features. A traced 0 gets a tiny one, so that its gradient is right."""
    least = _LEAST_WEIGHT if is_traced(weight) else 0.0
    return xp.sqrt(xp.where(weight > 0, weight, weight + least))


def _call(kernel: Kernel, a: Array, b: Array) -> Array:
    gram = kernel(a, b)
    if jnp.shape(gram) != (len(a), len(b)):
        raise ValueError(
            f"{type(kernel).__name__}.__call__ gave shape {jnp.shape(gram)} for {len(a)} and "
            f"{len(b)} rows. It must return the Gram matrix, one entry per pair of rows."
        )
    return gram.astype(a.dtype)


def _side_by_side(features: list[Partial], rows: Array) -> Array:
    return xp.concatenate(apply_each(features, rows), axis=1)
