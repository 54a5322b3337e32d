"""Running a kernel's networks once on a sample that many calls will use."""

import dataclasses
import itertools

from jax import Array
from jax.tree_util import Partial

from jmmd._call import Call
from jmmd._devices import Engine
from jmmd._engine.meshes import PerRow
from jmmd._engine.rows import over_rows
from jmmd._engine.sums import Sums
from jmmd._formulas.interface import check_is_kernel, map_kernels
from jmmd._formulas.mapped import Flattened
from jmmd._kernels.base import Kernel, Product, Scaled, Sum
from jmmd._kernels.deep import Deep
from jmmd._samples.rows import Rows
from jmmd._samples.sample import Sample, SampleLike, as_sample
from jmmd._samples.validate import RowForm, check_forms, form_of

_RAW = -1  # the entry that holds the rows themselves


def through_networks(
    name: str, data: SampleLike, kernel: Kernel, engine: Engine | None, like: RowForm | None = None
) -> Sample:
    """The sample as a dict of each network's outputs, for `after_networks(kernel)`.

    Outputs no longer show what the rows were, so rows unlike the reference's are refused here.
    """
    sample = as_sample(data, name)
    if not _has_networks(check_is_kernel(kernel)):
        return sample
    call = Call({name: sample}, [kernel], whole=[name], signed=True)
    if like is not None:
        check_forms({"the reference": like, name: form_of(sample)})
    deep = tuple(isinstance(term, Deep) for term in _terms(kernel))
    _, outputs = call.run(_outputs, engine, per_row=True, deep=deep)
    rows = as_sample(outputs.first(call.rows[0]), name)
    return sample._replace(points=rows.points, _layout=rows._layout, _columns=None)


def after_networks(kernel: Kernel) -> Kernel:
    """The kernel for rows from `through_networks`, which gives the same values."""
    if not _has_networks(kernel):
        return kernel
    numbers = iter(range(len(_terms(kernel))))

    def on_outputs(part: Kernel) -> Kernel:
        if isinstance(part, Sum | Product | Scaled):
            return part._replace(**map_kernels(on_outputs, vars(part)))
        if isinstance(part, Deep):
            return Deep(_Entry(next(numbers)), None, part.kernel)
        return Deep(_Entry(_RAW), None, part)

    return on_outputs(kernel)


@dataclasses.dataclass(frozen=True)
class _Entry:
    key: int

    def __call__(self, _: None, rows: dict[int, Array]) -> Array:
        return rows[self.key]


def _terms(kernel: Kernel) -> list[Kernel]:
    if not isinstance(kernel, Sum | Product | Scaled):
        return [kernel]
    parts: list[Kernel] = []
    map_kernels(parts.append, vars(kernel))  # in the order of `after_networks`
    return [term for part in parts for term in _terms(part)]


def _has_networks(kernel: Kernel) -> bool:
    """Whether it has networks, and all can be run ahead, which those in `nystrom` cannot."""
    return {isinstance(term, Deep) for term in _terms(kernel) if term._any_shape()} == {True}


def _outputs(
    engine: Engine, sample: Sample, kernel: Kernel, deep: tuple[bool, ...]
) -> tuple[None, PerRow]:
    networks = list(itertools.compress(_terms(kernel), deep))
    outputs = over_rows(engine, Partial(_through, networks), Rows(sample.points, None)).a
    if not all(deep):
        flat = next((term for term in _terms(kernel) if isinstance(term, Flattened)), None)
        outputs[_RAW] = sample.points if flat is None else flat._apply(sample.points)
    return None, PerRow(outputs)


def _through(networks: list[Deep], rows: Rows) -> Sums:
    return Sums(None, {i: network._apply(rows.data) for i, network in enumerate(networks)})
