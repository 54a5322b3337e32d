"""What a release must keep: `python tests/release/record.py FOLDER` stores it.

Run this once per format version, with that version of jmmd installed. The folders that it has
written are never edited.
"""

import contextlib
import io
import json
import os
import pickle
import sys
import tempfile
from pathlib import Path

import jax
import numpy as np

import jmmd
from jmmd._cli import main

KEY = jax.random.key(0)
_rng = np.random.default_rng(0)
X, Y, Z = (_rng.normal(shift, size=(n, 5)) for n, shift in ((110, 0), (101, 0.2), (104, 0.6)))
LONG = _rng.normal(size=(1500, 5))
RBF = jmmd.RBF(2.0)
FEW = {"num_permutations": 99}


def kernels():
    return {
        "rbf": RBF,
        "ard": jmmd.RBF(np.linspace(1, 3, 5)),
        "laplace": jmmd.Laplace(4.0),
        "matern": jmmd.Matern(3.0, nu=2.5),
        "rational_quadratic": jmmd.RationalQuadratic(2.0, alpha=0.7),
        "imq": jmmd.IMQ(2.0),
        "polynomial": jmmd.Polynomial(degree=2),
        "linear": jmmd.Linear(),
        "energy": jmmd.Energy(),
        "algebra": 3 * RBF + jmmd.IMQ(2.0) * jmmd.Linear(),
        "deep": jmmd.Deep(jax.lax.mul, np.float32(0.5), RBF),
        "random_features": jmmd.random_features(KEY, RBF, dim=5, num_features=16),
        "nystrom": jmmd.nystrom(RBF, Z[:6]),
    }


CALLS = {
    "mmd": lambda: jmmd.mmd(X, Y, RBF),
    "mmd2": lambda: jmmd.mmd2(jmmd.Sample(X, mask=X[:, 0] < 1, weights=X[:, 1] ** 2), Y, RBF),
    "mmd2_with_stderr": lambda: jmmd.mmd2_with_stderr(X, Y, RBF),
    "block_mmd2": lambda: jmmd.block_mmd2(KEY, X, Y, RBF, block_size=10),
    "mean_embedding": lambda: jmmd.mean_embedding(X, RBF, Z[:4]),
    "witness": lambda: jmmd.witness(X, Y, RBF, Z[:4]),
    "power_proxy": lambda: jmmd.power_proxy(X, Y, RBF),
    "median_heuristic": lambda: (jmmd.median_heuristic(X, Y), jmmd.median_heuristic(LONG)),
    "check_kernel": lambda: jmmd.check_kernel(RBF, X[:9]),
    "optimize_bandwidth": lambda: jmmd.optimize_bandwidth(X, Z),
    "optimize_kernel": lambda: jmmd.optimize_kernel(X, Z, jmmd.IMQ(9.0), num_steps=5),
    "permutation_test": lambda: jmmd.permutation_test(KEY, X, Y, **FEW),
    "tuned_test": lambda: jmmd.tuned_test(KEY, X, Z, train_fraction=0.5, **FEW),
    "aggregated_test": lambda: jmmd.aggregated_test(KEY, X, Y, [RBF, jmmd.Linear()], **FEW),
    "fuse_test": lambda: jmmd.fuse_test(KEY, X, Y, **FEW),
    "two_sample_test": lambda: jmmd.two_sample_test(KEY, X, Y, **FEW),
    "cross_test": lambda: jmmd.cross_test(KEY, X, Y),
    "relative_test": lambda: jmmd.relative_test(X, Y, Z),
    "evaluate": lambda: jmmd.evaluate(X, [Y, Z]),
    "kid": lambda: jmmd.kid(X, Y),
    "kid_subsets": lambda: jmmd.kid_subsets(KEY, X, Y, num_subsets=5, subset_size=40),
    "cmmd": lambda: jmmd.cmmd(X, Y),
    "stack": lambda: jmmd.stack([X[:2], Y[:3]]),
    "engine": lambda: jmmd.Engine(64, "high"),
    "encode_tables": lambda: jmmd.encode_tables({"a": [1.5, None], "id": [1, 2]}, {"A": [4.0]}),
}


def classed(rows):
    return jmmd.Sample(rows, strata=np.arange(len(rows)) % 3)


def tuner_state():
    return jmmd.Tuner().update(jmmd.Tuner().init(RBF), X, Z)[0]


# From format 2 on.
LATER_CALLS = {
    "pairwise_mmd2": lambda: jmmd.pairwise_mmd2([X, Y, Z], RBF),
    "stratified_mmd2": lambda: jmmd.stratified_mmd2(classed(X), classed(Z), RBF),
    "k_sample_test": lambda: jmmd.k_sample_test(KEY, [X, Y, Z], RBF, **FEW),
    "mmd_interval": lambda: jmmd.mmd_interval(X, Z, RBF),
    "rows_needed": lambda: jmmd.rows_needed(X, Z, RBF),
    "effect_size": lambda: jmmd.effect_size(KEY, X, Z),
    "groups": lambda: jmmd.mmd2_with_stderr(jmmd.Sample(X, groups=np.arange(110) // 3), Z, RBF),
}
# From format 3 on.
FORMAT_3_CALLS = {
    "hsic": lambda: jmmd.hsic(X[:, :2], X[:, 1:], RBF, jmmd.Energy(), normalize=True),
    "independence_test": lambda: jmmd.independence_test(KEY, X[:, :2], X[:, 1:], **FEW),
    "normal": lambda: jmmd.Normal(np.arange(5) / 9, 1.5),
    "mmd2_from_normal": lambda: jmmd.mmd2(X, jmmd.Normal(np.arange(5) / 9, 1.5), RBF),
    "ksd2": lambda: jmmd.ksd2(Z, -Z, jmmd.IMQ(2.0)),
    "goodness_of_fit_test": lambda: jmmd.goodness_of_fit_test(KEY, Z, -Z),
    "balance": lambda: jmmd.balance(X, Y),
    "time_blocks": lambda: jmmd.time_blocks(LONG[:200].cumsum(axis=0) % 2),
}
# Each state, and a way to go on from it.
STATES = {
    "reference": (lambda: jmmd.Reference(Z, RBF), lambda state: state.mmd2(X, unbiased=True)),
    "wide_reference": (lambda: jmmd.Reference(Z, 3 * jmmd.RBF(4e3)), lambda state: state.mmd2(X)),
    "mixed_reference": (
        lambda: jmmd.Reference(Z, RBF + jmmd.Polynomial() + jmmd.Energy() + 0.5),
        lambda state: state.mmd2(X),
    ),
    "kept_rows": (
        lambda: jmmd.Accumulator(RBF, dim=5, capacity=128).update(X[:50], Z),
        lambda state: state.update(X[50:]).estimate(),
    ),
    "moments": (
        lambda: jmmd.Accumulator(kernels()["random_features"], dim=5).update(X[:50], Z),
        lambda state: state.update(X[50:]).estimate(),
    ),
    "tuner": (tuner_state, lambda state: jmmd.Tuner().update(state, Y, Z)[0].kernel),
    "monitor": (
        lambda: jmmd.monitor(KEY, LONG[:, :1], false_alarm_rows=500).update(X[:, :1])[0],
        lambda state: state.update(Z[:, :1] + 2)[1],
    ),
}


def fields(value):
    """Any result as plain lists and dicts, under its public names."""
    if isinstance(value, tuple | list):
        return [fields(item) for item in value]
    if hasattr(value, "shape"):
        return np.asarray(value).tolist()
    if type(value).__module__.startswith("jmmd."):
        named = {k: fields(v) for k, v in vars(value).items() if k[0] != "_"}
        return {"class": type(value).__name__, **named}
    return value.__name__ if callable(value) else value


def printed_json(*arguments):
    with contextlib.redirect_stdout(io.StringIO()) as printed:
        main([*arguments, "--json"])
    return printed.getvalue()


def reports(folder):
    """Each command's JSON."""
    files = [str(Path(folder, f"{name}.npy")) for name in "xz"]
    np.save(files[0], X), np.save(files[1], Z)
    found = {}
    for command in ("test", "tune", "evaluate"):
        found[command] = json.loads(printed_json(command, *files).replace(f"{folder}/", ""))
    return found


def watch(*files):
    """`jmmd monitor`'s JSON, in a folder that `record_job` has filled."""
    options = "--state", "job.jmmd", "--false-alarm-rows", "2000"
    return json.loads(printed_json("monitor", "reference.csv", *files, *options))


def record_job(folder):
    """Leave a job's state after one file, and give what it says of the next."""
    folder.mkdir()
    with contextlib.chdir(folder):
        for name, rows in (("reference", LONG[:400]), ("calm", X), ("drifted", Z + 1)):
            lines = (f"{row[0]:.3f},{'ab'[int(row[1] > 0)]}\n" for row in rows)
            Path(f"{name}.csv").write_text("amount,plan\n" + "".join(lines))
        watch("calm.csv")
        state = Path("job.jmmd").read_bytes()
        found = watch("calm.csv", "drifted.csv")
        Path("job.jmmd").write_bytes(state)
    return found


def record(folder):
    folder.mkdir(exist_ok=True)
    results = {name: call() for name, call in (CALLS | LATER_CALLS | FORMAT_3_CALLS).items()}
    made = {"kernels": kernels(), "results": results}
    values = {kind: {k: fields(v) for k, v in found.items()} for kind, found in made.items()}
    made["states"] = {name: make() for name, (make, _) in STATES.items()}
    values["resumed"] = {k: fields(go_on(made["states"][k])) for k, (_, go_on) in STATES.items()}
    (folder / "objects.pickle").write_bytes(pickle.dumps(made))
    del results["engine"], results["encode_tables"]  # which `save` does not take
    jmmd.save(folder / "objects.jmmd", made | {"key": jax.random.key(7)})
    values["mmd2"] = {k: fields(jmmd.mmd2(X, Z, v, unbiased=True)) for k, v in kernels().items()}
    with tempfile.TemporaryDirectory() as scratch:
        os.environ["XDG_CACHE_HOME"] = scratch
        values["reports"] = reports(scratch)
        values["job"] = record_job(folder / "job")
    (folder / "values.json").write_text(json.dumps(values) + "\n")


if __name__ == "__main__":
    record(Path(sys.argv[1]))
