"""What the engine and `Call` ask of a kernel. The public `Kernel` needs both, so is not here."""

import functools
from collections.abc import Callable, Hashable, Iterator, Mapping
from typing import TypeVar

import jax
import numpy as np
from jax import Array
from jax.tree_util import Partial

from jmmd._arrays import stage, xp
from jmmd._formulas.planning import plan_for
from jmmd._formulas.plans import Frame, Plan, unchanged
from jmmd._formulas.terms import Formula, Term
from jmmd._pytree import Frozen, default_float, is_traced
from jmmd._samples.precision import Extent
from jmmd._types import AnyArray, PyTree, Real, SomeKernel

_Kernel = TypeVar("_Kernel")


class AbstractKernel(Frozen):
    """A subclass gives `_terms` or `_plan`. The other defaults are safe for any kernel."""

    def _plan(self, frame: Frame, levelled: bool) -> Plan:
        """The kernel as a function of two tiles. Unless `levelled`, its level is 0."""
        terms = self._terms()
        assert terms is not None
        return plan_for(terms, frame, levelled)

    def _terms(self) -> list[Term] | None:
        """The kernel as a sum of built-in terms on the rows as they are, if it is one."""
        return None

    def _formulas(self) -> list[Formula] | None:
        """The kernel as sums of built-in terms on the rows or on networks' outputs, if it is so."""
        terms = self._terms()
        return None if terms is None else [Formula(None, terms)]

    def _has_features(self) -> bool:
        """Whether k(x, y) = phi(x) . phi(y) for a phi so short that sums take linear time."""
        return False

    def _features(self, frame: Frame) -> Partial:
        """The map phi from rows to features, for a kernel that `_has_features`."""
        raise NotImplementedError

    def _turn(self, old: Frame, new: Frame) -> Callable[[Array], Array]:
        """The rotation, along the last axis, from phi in one frame to phi in another."""
        return unchanged

    def _needs_jax(self) -> bool:
        """False if NumPy can make the plan, embed rows and take their features."""
        return True

    def _widened(self, columns: int, width: int) -> "AbstractKernel | None":
        """The kernel that gives the same values once `columns` are padded to `width` with zeros."""
        return None

    def _shifted(self, centre: np.ndarray) -> "AbstractKernel | None":
        """The kernel that gives the same values on rows minus `centre`, if one is known."""
        return None

    def _float32_fails(self, extent: Extent) -> bool:
        """Whether float32 would keep fewer than three digits of MMD on such rows."""
        return extent.is_wild

    def _bandwidth(self) -> Real:
        """The least length on which it varies, or one for each column. Infinite if it has none."""
        scales = [term.scale for term in self._terms() or () if term.is_radial]
        scales = scales or [part._bandwidth() for part in self._parts()]
        return functools.reduce(xp.minimum, scales, np.inf)

    def _reach(self) -> Real:
        """How far the rounding of a row's offset from the origin may move it, for each column.

        It is infinite for a kernel that takes differences between far rows, as nearly all do.
        """
        limits = [reach for part in self._parts() if (reach := part._reach()) is not np.inf]
        return functools.reduce(xp.minimum, limits) if limits else np.inf

    def _is_bounded(self) -> bool:
        """Whether no row can make it large, as with kernels that have a bandwidth."""
        if (terms := self._terms()) is not None:
            return all(term.is_radial or term.profile == "constant" for term in terms)
        return False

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

    def _parts(self) -> list["AbstractKernel"]:
        return kernels_in(list(vars(self).values()))

    def _fields(self) -> Iterator[tuple[str, PyTree, Mapping[str, str]]]:
        """The name, value and metadata of each attribute that is neither static nor None."""
        fields = getattr(self, "__dataclass_fields__", {})
        for name, value in vars(self).items():
            metadata = fields[name].metadata if name in fields else {}
            if value is not None and not metadata.get("static"):
                yield name, value, metadata

    def _ranged(self) -> list[tuple[str, Array, str]]:
        """The name, value and allowed range of each parameter that has a range."""
        return [(name, v, meta["range"]) for name, v, meta in self._fields() if "range" in meta]

    def _check_values(self) -> None:
        for name, value, allowed in self._ranged():
            dtype = default_float()
            with np.errstate(over="ignore"):
                if not is_traced(value) and not _in_range(np.asarray(value, dtype), allowed):
                    raise ValueError(
                        f"{name} must be {allowed} and finite in {dtype}, not {value}."
                    )
        for part in self._parts():
            part._check_values()

    def _valid(self) -> Array:
        """What `_check_values` checks, as a traced boolean."""
        checks = [_in_range(value, allowed) for _, value, allowed in self._ranged()]
        return xp.all(xp.array(checks + [part._valid() for part in self._parts()]))


def is_kernel(value: object) -> bool:
    """Whether it is a kernel. Trees are cut off at those."""
    return isinstance(value, AbstractKernel)


def kernels_in(tree: PyTree) -> list[AbstractKernel]:
    """The outermost kernels among the tree's nodes."""
    return list(filter(is_kernel, jax.tree.leaves(tree, is_leaf=is_kernel)))


def map_kernels(change: Callable[[SomeKernel], PyTree], tree: PyTree) -> PyTree:
    """The tree with `change` applied to each of its outermost kernels."""
    return jax.tree.map(lambda v: change(v) if is_kernel(v) else v, tree, is_leaf=is_kernel)


def check_is_kernel(kernel: _Kernel) -> _Kernel:
    """The argument, once it is known to be a kernel."""
    if not is_kernel(kernel):
        raise TypeError(
            f"kernel must be a jmmd.Kernel such as jmmd.RBF(1.0), but is {kernel!r:.80}. "
            "To use your own function, wrap it in jmmd.Custom."
        )
    return kernel


def _in_range(value: AnyArray, allowed: str) -> Array | np.bool_:
    return ((value > 0 if allowed == "positive" else value >= 0) & (value < np.inf)).all()


def made_for(
    make: Callable[..., PyTree], kernel: AbstractKernel, frame: Frame, *options: Hashable
) -> PyTree:
    """`make(kernel, frame, *options)`, compiled if NumPy cannot run the kernel."""
    if kernel._needs_jax():
        return _compiled(make, options, frame.centred, kernel, frame.probe)
    return make(kernel, frame, *options)


@functools.partial(stage, static=3)
def _compiled(
    make: Callable[..., PyTree],
    options: tuple[Hashable, ...],
    centred: bool,
    kernel: AbstractKernel,
    probe: Array,
) -> PyTree:
    return make(kernel, Frame(probe, centred=centred), *options)
