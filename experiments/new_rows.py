"""How many of `effect_size`'s top rows are new: `python experiments/new_rows.py [--draws N]`.

One row of y in twenty is of a kind that x lacks, and as many rows are taken from the top. The
baseline is the distance to the nearest row of x. The sentences are the first of the docstrings in
eleven Python packages, one of which is the new kind. They are embedded by all-MiniLM-L6-v2, which
takes `pip install onnxruntime "tokenizers<0.23" huggingface_hub`.
"""

import ast
import functools
import importlib.util
from collections.abc import Callable
from pathlib import Path

import common
import jax
import numpy as np
from real_problems import TABLES, table
from scipy.spatial.distance import cdist
from sklearn.datasets import load_digits

import jmmd

Draw = Callable[[np.random.Generator], tuple[np.ndarray, np.ndarray]]
ROWS, NEW = 800, 40  # the new rows come first in y
KEPT = Path(__file__).parents[1] / "build" / "sentences.npz"
PACKAGES = "asyncio email logging tkinter xml matplotlib pandas pyarrow sklearn scipy.signal flax"


def sentences(package: str) -> list[str]:
    origin = Path(importlib.util.find_spec(package).origin).parent
    found = {}
    for path in sorted(p for p in origin.rglob("*.py") if "test" not in str(p.relative_to(origin))):
        for node in ast.walk(ast.parse(path.read_bytes())):
            if isinstance(node, ast.FunctionDef) and (text := ast.get_docstring(node)):
                found[" ".join(text.split("\n\n")[0].split()[:30])] = None
    return np.random.default_rng(0).permutation([s for s in found if len(s) > 30])[:250].tolist()


@functools.cache
def embeddings() -> tuple[np.ndarray, np.ndarray]:
    if not KEPT.exists():
        import onnxruntime
        from huggingface_hub import hf_hub_download
        from tokenizers import Tokenizer

        fetch = functools.partial(hf_hub_download, "Xenova/all-MiniLM-L6-v2")
        model = onnxruntime.InferenceSession(fetch("onnx/model.onnx"))
        tokenizer = Tokenizer.from_file(fetch("tokenizer.json"))

        def embedded(text: str) -> np.ndarray:
            tokens = tokenizer.encode(text)
            ids = np.array([tokens.ids[: sum(tokens.attention_mask)]])
            given = {"input_ids": ids, "attention_mask": 0 * ids + 1, "token_type_ids": 0 * ids}
            mean = model.run(None, given)[0][0].mean(axis=0)
            return mean / np.linalg.norm(mean)

        texts = [(text, i) for i, name in enumerate(PACKAGES.split()) for text in sentences(name)]
        KEPT.parent.mkdir(exist_ok=True)
        np.savez(KEPT, [embedded(text) for text, _ in texts], [kind for _, kind in texts])
    rows, kinds = np.load(KEPT).values()
    return rows, kinds


def new_class(load: Callable[[], tuple[np.ndarray, np.ndarray]]) -> Draw:
    def draw(rng: np.random.Generator) -> tuple[np.ndarray, np.ndarray]:
        rows, kinds = load()
        is_new = kinds == rng.choice(np.unique(kinds))
        old, new = rng.permutation(rows[~is_new]), rng.permutation(rows[is_new])
        return old[:ROWS], np.r_[new[:NEW], old[ROWS : 2 * ROWS - NEW]]

    return draw


def in_tables(fault: Callable[[np.ndarray, np.ndarray], np.ndarray]) -> Draw:
    def draw(rng: np.random.Generator) -> tuple[np.ndarray, np.ndarray]:
        tables = [rows for name in TABLES if len(rows := table(*name)) >= 2 * ROWS]
        rows = rng.permutation(tables[rng.integers(len(tables))])[: 2 * ROWS]
        rows = rows[:, rng.permutation(rows.shape[1])[:10]]
        column = np.argmax([len(np.unique(own)) >= 15 for own in rows.T])
        rows[ROWS : ROWS + NEW, column] = fault(rows[ROWS : ROWS + NEW, column], rows[:, column])
        return rows[:ROWS], rows[ROWS:]

    return draw


def normals(rng: np.random.Generator) -> tuple[np.ndarray, np.ndarray]:
    x, y = rng.normal(size=(2, ROWS, 30))
    y[:NEW, 0] += 3
    return x, y


CASES = {
    "a class of digits": new_class(functools.partial(load_digits, return_X_y=True)),
    "a package's sentences": new_class(embeddings),
    "real tables: a column times 10": in_tables(lambda cells, _: 10 * cells),
    "real tables: a column plus 2 spreads": in_tables(lambda cells, all: cells + 2 * all.std()),
    "real tables: a default value": in_tables(lambda cells, _: 0 * cells + cells[0]),
    "30 normal columns: one plus 3": normals,
}


def top_rows(draws: int) -> None:
    def precision(draw: Draw, seed: int) -> list[float]:
        x, y = draw(rng := np.random.default_rng(seed))
        ours = np.asarray(jmmd.effect_size(jax.random.key(seed), x, y).scores_y)
        ties = rng.random(ROWS)
        return [np.mean(np.lexsort([ties, s])[-NEW:] < NEW) for s in (ours, cdist(y, x).min(1))]

    means = (np.mean([precision(d, seed) for seed in range(draws)], 0) for d in CASES.values())
    rows = ([name, *(f"{v:.2f}" for v in own)] for name, own in zip(CASES, means, strict=True))
    common.table(["New rows", "effect_size", "nearest row of x"], rows)


if __name__ == "__main__":
    common.run_parts(__doc__, [top_rows])
