"""The `Kernel` class, its algebra, and the plan that it hands the engine."""

import dataclasses
import functools
from collections.abc import Callable, Iterator, Mapping
from typing import Any, NamedTuple, Self

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array
from jax.tree_util import Partial

from jmmd._numerics import cast, middle, safe_sqrt, working_dtype
from jmmd._pytree import Frozen, PyTree, is_traced
from jmmd._samples import (
    Sample,
    SampleLike,
    as_array,
    shared_centre,
    to_device_precision,
    validate,
)

# Field metadata: the values that a parameter may take, and how the optimiser moves it.
POSITIVE = {"range": "positive", "step": "scale"}
NON_NEGATIVE = {"range": "non-negative", "step": "scale"}
FREE = {"step": "add"}
FIXED = {"step": "none"}

PROBE_ROWS = 10
MAX_ARRAY_BYTES = 2**33


class Plan(NamedTuple):
    """A kernel made ready for data like the probe, which is a few typical rows.

    MMD ignores a constant added to the kernel. Tiles therefore come with a typical value, the
    level, already subtracted, which keeps the digits that differ between pairs.
    """

    embed: Callable[[Array], PyTree]  # run once on all rows
    tile: Partial  # (embedded a, embedded b) -> k(a, b) - level
    level: Any


class Kernel(Frozen):
    """A symmetric, positive semi-definite function of two rows, and an immutable pytree.

    `kernel(x, y)` is the Gram matrix. Kernels combine as `k1 + k2`, `k1 * k2` and `0.5 * k`.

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
            setattr(
                self, name, value.item() if type(value) is np.ndarray and not value.ndim else value
            )
        self._check_values()

    def __call__(self, x: Any, y: Any) -> Array:
        """The Gram matrix, `(len(x), len(y))`."""
        if type(self)._plan is Kernel._plan:
            raise TypeError(f"{type(self).__name__} needs a __call__(self, x, y) method.")
        kernel, (a, b) = prepare(self, {"x": x, "y": y})
        if len(jax.tree.leaves((a, b))) > 2:
            raise ValueError("A Gram matrix has no use for masks or weights; pass the points.")
        if 4 * len(a.points) * len(b.points) > MAX_ARRAY_BYTES:
            raise MemoryError(
                f"A {len(a.points)} x {len(b.points)} Gram matrix is past the limit of 8 GiB. "
                "The estimators never build it, and take linear time with random_features."
            )
        return _gram(kernel, a.points, b.points)

    def __add__(self, other: "Kernel") -> "Kernel":
        if not isinstance(other, Kernel):
            return NotImplemented
        terms = (k.terms if isinstance(k, Sum) else (k,) for k in (self, other))
        return Sum(sum(terms, ()))

    def __radd__(self, other: Any) -> "Kernel":
        return self if isinstance(other, int) and other == 0 else NotImplemented  # for sum()

    def __mul__(self, other: Any) -> "Kernel":
        return Product(self, other) if isinstance(other, Kernel) else Scaled(other, self)

    __rmul__ = __mul__

    # What the rest of the package asks of a kernel. The defaults suit any `__call__`.

    def _plan(self, probe: Array, levelled: bool) -> Plan:
        return plain_plan(lambda rows: rows, Partial(_call, self), probe, levelled)

    def _feature_map(self, probe: Array) -> Callable[[Array], Array] | None:
        """phi with k(x, y) = phi(x) . phi(y), if it is short enough to make sums linear in time."""
        return None

    def _shifted(self, centre: np.ndarray) -> "Kernel | None":
        """The kernel that gives the same values on rows minus `centre`, if one is known."""
        return None

    def _check_rows(self, shape: tuple[int, ...]) -> None:
        """Refuse rows of a shape that the parameters do not fit."""
        for name, value, _ in self._ranged():
            if np.shape(value) not in ((), shape if name == "sigma" else ()):
                raise ValueError(
                    f"{name} has shape {np.shape(value)}, but must be one number"
                    + (f" or one per feature ({shape[0]})" if name == "sigma" else "")
                    + ". To try several values, vmap over the kernel."
                )
        for part in self._parts():
            part._check_rows(shape)

    def _any_shape(self) -> bool:
        """Whether rows may be images or other arrays."""
        return False

    def _definite(self) -> bool:
        """False for a kernel that is only conditionally positive definite."""
        return all(part._definite() for part in self._parts())

    def _parts(self) -> list["Kernel"]:
        return kernels_in(list(vars(self).values()))

    def _fields(self) -> Iterator[tuple[str, Any, Mapping[str, Any]]]:
        fields = getattr(self, "__dataclass_fields__", {})
        for name, value in vars(self).items():
            metadata = fields[name].metadata if name in fields else {}
            if value is not None and not metadata.get("static"):
                yield name, value, metadata

    def _ranged(self) -> list[tuple[str, Any, str]]:
        return [(name, v, meta["range"]) for name, v, meta in self._fields() if "range" in meta]

    def _check_values(self) -> None:
        for name, value, allowed in self._ranged():
            dtype = jnp.result_type(float)
            with np.errstate(over="ignore"):
                if not is_traced(value) and not _in_range(np.asarray(value, dtype), allowed):
                    raise ValueError(
                        f"{name} must be {allowed} and finite in {dtype}, not {value}."
                    )
        for part in self._parts():
            part._check_values()

    def _valid(self) -> Any:
        """What `_check_values` checks, as a traced boolean."""
        checks = [_in_range(value, allowed) for _, value, allowed in self._ranged()]
        return jnp.all(jnp.array(checks + [part._valid() for part in self._parts()]))


class _Combination(Kernel):
    """A kernel made of others on the same rows."""

    def _shifted(self, centre: np.ndarray) -> Self | None:
        if any(part._shifted(centre) is None for part in self._parts()):
            return None
        return self._replace(
            **jax.tree.map(
                lambda v: v._shifted(centre) if is_kernel(v) else v, vars(self), is_leaf=is_kernel
            )
        )

    def _any_shape(self) -> bool:
        return all(part._any_shape() for part in self._parts())


class Sum(_Combination):
    """`k1 + k2 + ...`"""

    terms: tuple[Kernel, ...]

    def _plan(self, probe: Array, levelled: bool) -> Plan:
        embeds, tiles, levels = zip(*(k._plan(probe, levelled) for k in self.terms), strict=True)
        return Plan(lambda rows: [f(rows) for f in embeds], Partial(_sum_tile, tiles), sum(levels))

    def _feature_map(self, probe: Array) -> Callable[[Array], Array] | None:
        maps = [f for term in self.terms if (f := term._feature_map(probe))]
        if len(maps) < len(self.terms):
            return None
        return lambda rows: jnp.concatenate([f(rows) for f in maps], axis=1)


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

    def _plan(self, probe: Array, levelled: bool) -> Plan:
        p, q = self.left._plan(probe, levelled), self.right._plan(probe, levelled)
        tile = Partial(_product_tile, p.tile, p.level, q.tile, q.level)
        return Plan(lambda rows: (p.embed(rows), q.embed(rows)), tile, p.level * q.level)


class Scaled(_Combination):
    """`weight * kernel`"""

    weight: Any = dataclasses.field(metadata=NON_NEGATIVE)
    kernel: Kernel = dataclasses.field()

    def _plan(self, probe: Array, levelled: bool) -> Plan:
        embed, tile, level = self.kernel._plan(probe, levelled)
        return Plan(embed, Partial(_scaled_tile, self.weight, tile), self.weight * level)

    def _feature_map(self, probe: Array) -> Callable[[Array], Array] | None:
        features = self.kernel._feature_map(probe)
        return features and (lambda rows: safe_sqrt(self.weight) * features(rows))


def prepare(
    kernel: Any, named: Mapping[str, SampleLike], *, optional: bool = False, **rules: Any
) -> tuple[Any, list[Sample]]:
    """Check kernels and samples against each other, and centre both where that changes nothing.

    If `optional`, a kernel of `None` stands for one of x - y that is yet to be chosen. `rules` go
    to `validate`.
    """
    members = [] if optional and kernel is None else [kernel]
    ready, samples = prepare_family(members, named, **rules)
    return ready[0] if ready else None, samples


def prepare_family(
    kernels: list[Kernel], named: Mapping[str, SampleLike], **rules: Any
) -> tuple[list[Kernel], list[Sample]]:
    """`prepare` for any number of kernels."""
    samples = validate(named, any_shape=takes_any_shape(kernels), **rules)
    centre = centre_for(kernels, samples)
    samples = [to_device_precision(s, name, centre) for name, s in zip(named, samples, strict=True)]
    return [ready_kernel(kernel, centre) for kernel in kernels], samples


def takes_any_shape(kernels: list[Any]) -> bool:
    return bool(kernels) and all(check_is_kernel(kernel)._any_shape() for kernel in kernels)


def centre_for(kernels: list[Kernel], samples: list[Sample]) -> np.ndarray | None:
    """The point to subtract from the rows before they lose digits, if the kernels allow one."""
    for kernel in kernels:
        check_is_kernel(kernel)._check_rows(samples[0].points.shape[1:])
    centre = shared_centre(samples)
    if centre is None or any(kernel._shifted(centre) is None for kernel in kernels):
        return None
    return centre


def ready_kernel(kernel: Kernel, centre: np.ndarray | None) -> Kernel:
    kernel._check_values()
    # A Python float and an array of the same value would otherwise compile separately.
    return jax.tree.map(
        lambda leaf: np.asarray(leaf) if isinstance(leaf, float) else leaf,
        kernel if centre is None else kernel._shifted(centre),
    )


def is_kernel(value: Any) -> bool:
    return isinstance(value, Kernel)


def kernels_in(tree: PyTree) -> list[Kernel]:
    return list(filter(is_kernel, jax.tree.leaves(tree, is_leaf=is_kernel)))


def check_is_kernel(kernel: Any) -> Kernel:
    if not isinstance(kernel, Kernel):
        raise TypeError(
            f"kernel must be a jmmd.Kernel such as jmmd.RBF(1.0), but is {kernel!r:.80}. "
            "To use your own function, subclass jmmd.Kernel."
        )
    return kernel


def plain_plan(
    embed: Callable[[Array], Array], gram: Partial, probe: Array, levelled: bool
) -> Plan:
    """The plan for a Gram function that has no more exact way to subtract its level."""
    rows = embed(probe)
    level = jax.lax.stop_gradient(middle(jnp.diag(gram(rows[:-1], rows[1:])))) if levelled else 0.0
    return Plan(embed, Partial(_lowered_tile, gram, level), level)


def probe_ranks(count: Any) -> Any:
    """Which rows make the probe: spread out, and no row next to itself."""
    return np.arange(PROBE_ROWS) * (count // PROBE_ROWS + (count < PROBE_ROWS)) % count


@jax.jit
@jax.default_matmul_precision("highest")
def _gram(kernel: Kernel, x: Array, y: Array) -> Array:
    dtype = working_dtype(x, y)
    x, y = x.astype(dtype), y.astype(dtype)
    embed, tile, _ = cast(kernel, dtype)._plan(x[probe_ranks(len(x))], False)
    return tile(embed(x), embed(y)) * jnp.where(kernel._valid(), 1, jnp.nan).astype(dtype)


def _in_range(value: Any, allowed: str) -> Any:
    return ((value > 0 if allowed == "positive" else value >= 0) & (value < np.inf)).all()


def _call(kernel: Kernel, a: Array, b: Array) -> Array:
    gram = kernel(a, b)
    if jnp.shape(gram) != (len(a), len(b)):
        raise ValueError(
            f"{type(kernel).__name__}.__call__ gave shape {jnp.shape(gram)} for {len(a)} and "
            f"{len(b)} rows. It must return the Gram matrix, one entry per pair of rows."
        )
    return gram.astype(a.dtype)


def _lowered_tile(gram: Partial, level: Array, a: Array, b: Array) -> Array:
    return gram(a, b) - level


def _sum_tile(tiles: tuple[Partial, ...], a: PyTree, b: PyTree) -> Array:
    return functools.reduce(jnp.add, (f(*rows) for f, *rows in zip(tiles, a, b, strict=True)))


def _product_tile(
    left: Partial, left_level: Array, right: Partial, right_level: Array, a: PyTree, b: PyTree
) -> Array:
    p, q = left(a[0], b[0]), right(a[1], b[1])
    return p * q + left_level * q + right_level * p


def _scaled_tile(weight: Array, tile: Partial, a: PyTree, b: PyTree) -> Array:
    return weight * tile(a, b)
