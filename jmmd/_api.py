"""The public names."""

from jmmd._engine.devices import Engine
from jmmd._estimators import (
    Estimate,
    block_mmd2,
    mean_embedding,
    mmd,
    mmd2,
    mmd2_with_stderr,
    power_proxy,
    witness,
)
from jmmd._evaluate import Evaluation, SubsetEstimate, cmmd, evaluate, kid, kid_subsets
from jmmd._hypothesis.aggregated import AggregatedTestResult, aggregated_test, fuse_test
from jmmd._hypothesis.asymptotic import cross_test, relative_test
from jmmd._hypothesis.permutation import TunedTestResult, permutation_test, tuned_test
from jmmd._hypothesis.results import TestResult
from jmmd._kernels.base import Kernel
from jmmd._kernels.check import KernelCheck, check_kernel
from jmmd._kernels.features import Deep, Linear, Polynomial, nystrom, random_features
from jmmd._kernels.radial import IMQ, RBF, Energy, Laplace, Matern, RationalQuadratic
from jmmd._optimize import History, Optimization, optimize_bandwidth, optimize_kernel
from jmmd._samples import Sample, stack
from jmmd._scales import median_heuristic
