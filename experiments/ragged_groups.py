"""Test 300 groups of unequal size in one `vmap`: `python experiments/ragged_groups.py`."""

import jax
import numpy as np
from common import save, subplots

import jmmd

GROUPS, CHANGED = 300, 60


def main() -> None:
    rng = np.random.default_rng(0)
    sizes, changed = rng.integers(10, 150, (2, GROUPS)), np.arange(GROUPS) < CHANGED
    before = jmmd.stack(rng.normal(size=(n, 3)) for n in sizes[0])
    after = jmmd.stack(
        rng.normal(0.4 * c, size=(n, 3)) for n, c in zip(sizes[1], changed, strict=True)
    )
    keys = jax.random.split(jax.random.key(0), GROUPS)
    result = jax.vmap(jmmd.permutation_test)(keys, before, after)
    ax = subplots(size=(7, 3.6))
    for label, group, colour in (
        ("unchanged", ~changed, "grey"),
        ("changed", changed, "firebrick"),
    ):
        print(f"{label}: {result.reject()[group].sum()} of {group.sum()} rejected")
        ax.scatter(sizes.min(axis=0)[group], result.pvalue[group], s=12, c=colour, label=label)
    ax.axhline(0.05, color="black", linestyle=":")
    ax.set(yscale="log", xlabel="rows in the smaller sample", ylabel="p-value")
    ax.legend()
    save(ax, "groups")


if __name__ == "__main__":
    main()
