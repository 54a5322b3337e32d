"""One call of every public function, as a function of two samples and an engine."""

import jax
import numpy as np
from cases import KEY, RBF

import jmmd

FAST = jmmd.random_features(KEY, RBF, dim=6, num_features=16)


def classed(rows):
    sample = rows if isinstance(rows, jmmd.Sample) else jmmd.Sample(rows)
    return jmmd.Sample(sample.points, mask=sample.mask, strata=np.arange(len(sample.points)) % 3)


FEW = {"num_permutations": 19}
CALLS = {
    "mmd": lambda x, y, **e: jax.value_and_grad(jmmd.mmd, (0, 2))(x, y, RBF, **e),
    "mean_embedding": lambda x, y, **e: jmmd.mean_embedding(x, FAST, y, **e),
    "witness": lambda x, y, **e: jmmd.witness(x, y, RBF, y, **e),
    "power_proxy": lambda x, y, **e: jmmd.power_proxy(x, y, RBF, **e),
    "mmd2_with_stderr": lambda x, y, **e: jmmd.mmd2_with_stderr(x, y, FAST, **e),
    "pairwise_mmd2": lambda x, y, **e: jmmd.pairwise_mmd2([x, y, x], RBF, unbiased=True, **e),
    "stratified_mmd2": lambda x, y, **e: (
        jmmd.stratified_mmd2(*map(classed, (x, y)), RBF, **e).value
    ),
    "reference": lambda x, y, **e: jmmd.Reference(y, RBF, **e).mmd2(x, unbiased=True, **e),
    "k_sample_test": lambda x, y, **e: jmmd.k_sample_test(KEY, [x, y, x], **FEW, **e),
    "block_mmd2": lambda x, y, **e: jmmd.block_mmd2(KEY, x, y, RBF, block_size=3, **e),
    "intervals": lambda x, y, **e: jmmd.rows_needed(x, y, RBF, **e),
    "effect_size": lambda x, y, **e: jmmd.effect_size(KEY, x, y, **e),
    "median_heuristic": jmmd.median_heuristic,
    "optimize_bandwidth": lambda x, y, **e: jmmd.optimize_bandwidth(x, y, num_steps=2, **e),
    "optimize_kernel": lambda x, y, **e: jmmd.optimize_kernel(
        x, y, RBF, num_steps=3, batch_size=10, key=KEY, **e
    ),
    "tuner": lambda x, y, **e: jmmd.Tuner().update(jmmd.Tuner().init(RBF), x, y, **e),
    "permutation_test": lambda x, y, **e: jmmd.permutation_test(KEY, x, y, **FEW, **e),
    "tuned_test": lambda x, y, **e: jmmd.tuned_test(KEY, x, y, num_steps=2, **FEW, **e),
    "aggregated_test": lambda x, y, **e: jmmd.aggregated_test(KEY, x, y, [RBF, FAST], **FEW, **e),
    "fuse_test": lambda x, y, **e: jmmd.fuse_test(KEY, x, y, **FEW, **e),
    "two_sample_test": lambda x, y, **e: jmmd.two_sample_test(KEY, x, y, **FEW, **e),
    "cross_test": lambda x, y, **e: jmmd.cross_test(KEY, x, y, **e),
    "relative_test": lambda x, y, **e: jmmd.relative_test(x, y, y * 2, **e),
    "evaluate": lambda x, y, **e: jmmd.evaluate(x, [y, y + 1], **e),
    "kid_cmmd": lambda x, y, **e: (jmmd.kid(x, y, **e), jmmd.cmmd(x, y, **e)),
    "kid_subsets": lambda x, y, **e: jmmd.kid_subsets(KEY, x, y, num_subsets=3, subset_size=9, **e),
    "hsic": lambda x, y, **e: jmmd.hsic(x, x, RBF, jmmd.IMQ(1.0), normalize=True, **e),
    "independence_test": lambda x, y, **e: jmmd.independence_test(KEY, x, x, **FEW, **e),
    "normal": lambda x, y, **e: jmmd.mmd2(x, jmmd.Normal(0.0, 1.0), RBF, **e),
    "ksd2": lambda x, y, **e: jmmd.ksd2(x, jax.lax.neg, RBF, **e),
    "fit_test": lambda x, y, **e: jmmd.goodness_of_fit_test(KEY, x, jax.lax.neg, num_draws=19, **e),
    "balance": lambda x, y, **e: jmmd.balance(x, y, **e).mmd2_after,
    "nystrom": lambda x, y, **e: jmmd.mmd2(x, y, jmmd.nystrom(RBF, y[:4]), **e),
}
FAMILY = [jmmd.RBF(1.0), jmmd.Linear(), jmmd.RBF(3.0), jmmd.Energy(), jmmd.IMQ(2.0)]
TESTS = {
    "permutation": lambda k, x, y: jmmd.permutation_test(k, x, y, num_permutations=99),
    "tuned": lambda k, x, y: jmmd.tuned_test(k, x, y, num_steps=0, num_permutations=99),
    "ard": lambda k, x, y: jmmd.tuned_test(k, x, y, ard=True, num_steps=0, num_permutations=99),
    "aggregated": lambda k, x, y: jmmd.aggregated_test(k, x, y, FAMILY, num_permutations=99),
    "fuse": lambda k, x, y: jmmd.fuse_test(k, x, y, num_permutations=99),
    "two_sample": lambda k, x, y: jmmd.two_sample_test(k, x, y, num_permutations=99),
}
