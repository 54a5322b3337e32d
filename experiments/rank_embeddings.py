"""Rank corrupted photographs by their embeddings: `python experiments/rank_embeddings.py`.

It needs torch and transformers, and downloads facebook/dinov2-small. The images are random crops
of the two photographs that ship with scikit-learn.
"""

import numpy as np
import torch
from common import save, subplots
from sklearn.datasets import load_sample_images
from transformers import AutoModel

import jmmd

SIDE = 56
NOISE = (0, 0.005, 0.01, 0.02, 0.04, 0.08)


def main() -> None:
    model, rng = AutoModel.from_pretrained("facebook/dinov2-small"), np.random.default_rng(0)
    photographs = np.array(load_sample_images().images) / 255

    def embed(rows: int, noise: float) -> np.ndarray:
        corners = rng.integers(0, np.subtract(photographs.shape[:3], [0, SIDE, SIDE]), (rows, 3))
        crops = np.array([photographs[p, i : i + SIDE, j : j + SIDE] for p, i, j in corners])
        crops = np.clip(crops + noise * rng.normal(size=crops.shape), 0, 1)
        pixels = (crops - [0.485, 0.456, 0.406]) / [0.229, 0.224, 0.225]
        with torch.no_grad():
            return model(torch.tensor(pixels).float().permute(0, 3, 1, 2)).pooler_output.numpy()

    reference, candidates = embed(300, 0), [embed(150, noise) for noise in NOISE]
    found = jmmd.evaluate(reference, candidates)
    print(found)
    for i in range(len(NOISE) - 1):
        pvalue = jmmd.relative_test(reference, *candidates[i : i + 2], found.kernel).pvalue
        print(f"noise {NOISE[i]} is closer than {NOISE[i + 1]}: p = {pvalue:.2g}")
    names = [f"noise {noise}" for noise in NOISE]
    save(jmmd.plot.ranking(found, names, ax=subplots(size=(7, 3))), "ranking")


if __name__ == "__main__":
    main()
