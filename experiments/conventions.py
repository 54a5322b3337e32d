"""Check each other library's MMD against jmmd's: `python experiments/conventions.py DIR`.

DIR holds the environments of `speed.py`, and one named frouros. The one named keops also needs
torchmetrics and pytorch-ignite.
"""

import subprocess
import sys
from pathlib import Path

import jax
import numpy as np
from common import table

import jmmd

DATA = """
import numpy as np
x, y = np.random.default_rng(0).normal(size=(2, 101, 4)).astype("float32")
y += 0.5
"""
TORCH = "import torch; a, b = torch.tensor(x), torch.tensor(y)"
ALIBI = "from alibi_detect.cd import MMDDrift"
COREAX = "from coreax import *; from coreax.kernels import median_heuristic"
KID = f"""{TORCH}
from torchmetrics.image.kid import KernelInceptionDistance
def kid(size):
    metric = KernelInceptionDistance(torch.nn.Identity(), subsets=2000, subset_size=size)
    metric.update(a, real=True); metric.update(b, real=False); torch.manual_seed(0)
    return metric.compute()
"""
IGNITE = f"""{TORCH}
from ignite.metrics import MaximumMeanDiscrepancy
metric = MaximumMeanDiscrepancy(var=4.0); metric.update((a, b))
"""
FROUROS = """
from functools import partial
from frouros.detectors.data_drift import MMD
from frouros.utils.kernels import rbf_kernel
detector = MMD(kernel=partial(rbf_kernel, sigma=2.0)); detector.fit(X=x)
"""


def main(peers: Path) -> None:
    x, y = np.random.default_rng(0).normal(size=(2, 101, 4)).astype("float32")
    y += 0.5
    u, v = (jmmd.mmd2(x, y, jmmd.RBF(2.0), unbiased=flag) for flag in (True, False))
    median = jmmd.median_heuristic(x) / 2**0.5
    subsets = jmmd.kid_subsets(jax.random.key(0), x, y, num_subsets=2000, subset_size=50)
    alibi = "MMDDrift(x, backend='pytorch', sigma=np.array([2.0])).predict(y)['data']['distance']"
    geomloss = f"{TORCH}; from geomloss import SamplesLoss"
    checks = [
        ("alibi-detect", "alibi", ALIBI, alibi, u),
        (
            "its median",
            "alibi",
            ALIBI,
            "MMDDrift(x, backend='pytorch')._detector.kernel.sigma",
            median,
        ),
        ("frouros", "frouros", FROUROS, "detector.compare(X=y)[0].distance", u),
        (
            "coreax",
            "coreax",
            COREAX,
            "MMD(SquaredExponentialKernel(2.0)).compute(Data(x), Data(y))",
            v**0.5,
        ),
        ("its median", "coreax", COREAX, "median_heuristic(x)", median),
        ("geomloss", "keops", geomloss, "SamplesLoss('gaussian', blur=2.0)(a, b)", v / 2),
        ("ignite", "keops", IGNITE, "metric.compute()", u**0.5),
        ("torchmetrics, all rows", "keops", KID, "kid(101)[0]", jmmd.kid(x, y)),
        ("its subsets' mean", "keops", KID, "kid(50)[0]", subsets.mean),
        ("its subsets' std", "keops", KID, "kid(50)[1]", subsets.std),
    ]

    def theirs(environment: str, setup: str, expression: str) -> str:
        python = peers / environment / "bin" / "python"
        if not python.exists():
            return "absent"
        code = f"{DATA}\n{setup}\nprint('%.6g' % float({expression}))"
        return subprocess.check_output([python, "-W", "ignore", "-c", code], text=True).split()[-1]

    rows = ([name, theirs(*call), f"{ours:.6g}"] for name, *call, ours in checks)
    table(["library", "theirs", "from jmmd"], rows)


if __name__ == "__main__":
    main(Path(sys.argv[1]))
