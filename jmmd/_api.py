"""The public names."""

from jmmd._devices import Engine
from jmmd._effect.size import EffectSize, effect_size
from jmmd._estimators.blocks import block_mmd2
from jmmd._estimators.dependence import hsic
from jmmd._estimators.intervals import Interval, RowsNeeded, mmd_interval, rows_needed
from jmmd._estimators.mmd import mmd, mmd2
from jmmd._estimators.normal import Normal
from jmmd._estimators.pairwise import pairwise_mmd2
from jmmd._estimators.reference import Reference
from jmmd._estimators.stein import ksd2
from jmmd._estimators.strata import StratifiedEstimate, stratified_mmd2
from jmmd._estimators.variance import Estimate, mmd2_with_stderr, power_proxy
from jmmd._estimators.witness import mean_embedding, witness
from jmmd._evaluate import Evaluation, SubsetEstimate, cmmd, evaluate, kid, kid_subsets
from jmmd._hypothesis.aggregated import AggregatedTestResult, aggregated_test, fuse_test
from jmmd._hypothesis.asymptotic import cross_test, relative_test
from jmmd._hypothesis.fit import FitTestResult, goodness_of_fit_test
from jmmd._hypothesis.independence import IndependenceTestResult, independence_test
from jmmd._hypothesis.k_sample import KSampleTestResult, k_sample_test
from jmmd._hypothesis.permutation import permutation_test
from jmmd._hypothesis.results import TestResult, TunedTestResult
from jmmd._hypothesis.tuned import tuned_test
from jmmd._hypothesis.two_sample import TwoSampleTestResult, two_sample_test
from jmmd._kernels.base import Kernel
from jmmd._kernels.check import KernelCheck, check_kernel
from jmmd._kernels.custom import Custom
from jmmd._kernels.deep import Deep
from jmmd._kernels.features import Linear, Polynomial, nystrom, random_features
from jmmd._kernels.radial import IMQ, RBF, Energy, Laplace, Matern, RationalQuadratic
from jmmd._objectives.balancing import Balance, balance
from jmmd._objectives.thinning import thin
from jmmd._optimize.bandwidth import History, Optimization, optimize_bandwidth, optimize_kernel
from jmmd._optimize.tuner import Tuner, TunerInfo, TunerState
from jmmd._samples.buckets import stack
from jmmd._samples.sample import Sample
from jmmd._scales import median_heuristic
from jmmd._series import time_blocks
from jmmd._storage import load, save
from jmmd._streaming.accumulator import Accumulator
from jmmd._streaming.monitor import Monitor, MonitorInfo, monitor
from jmmd._streaming.sequential import SequentialTest, SequentialTestResult, sequential_test
from jmmd._tables.encode import EncodedTables, encode_tables

__all__ = [
    "IMQ",
    "RBF",
    "Accumulator",
    "AggregatedTestResult",
    "Balance",
    "Custom",
    "Deep",
    "EffectSize",
    "EncodedTables",
    "Energy",
    "Engine",
    "Estimate",
    "Evaluation",
    "FitTestResult",
    "History",
    "IndependenceTestResult",
    "Interval",
    "KSampleTestResult",
    "Kernel",
    "KernelCheck",
    "Laplace",
    "Linear",
    "Matern",
    "Monitor",
    "MonitorInfo",
    "Normal",
    "Optimization",
    "Polynomial",
    "RationalQuadratic",
    "Reference",
    "RowsNeeded",
    "Sample",
    "SequentialTest",
    "SequentialTestResult",
    "StratifiedEstimate",
    "SubsetEstimate",
    "TestResult",
    "TunedTestResult",
    "Tuner",
    "TunerInfo",
    "TunerState",
    "TwoSampleTestResult",
    "aggregated_test",
    "balance",
    "block_mmd2",
    "check_kernel",
    "cmmd",
    "cross_test",
    "effect_size",
    "encode_tables",
    "evaluate",
    "fuse_test",
    "goodness_of_fit_test",
    "hsic",
    "independence_test",
    "k_sample_test",
    "kid",
    "kid_subsets",
    "ksd2",
    "load",
    "mean_embedding",
    "median_heuristic",
    "mmd",
    "mmd2",
    "mmd2_with_stderr",
    "mmd_interval",
    "monitor",
    "nystrom",
    "optimize_bandwidth",
    "optimize_kernel",
    "pairwise_mmd2",
    "permutation_test",
    "power_proxy",
    "random_features",
    "relative_test",
    "rows_needed",
    "save",
    "sequential_test",
    "stack",
    "stratified_mmd2",
    "thin",
    "time_blocks",
    "tuned_test",
    "two_sample_test",
    "witness",
]
