"""Trains what export_gradients.py wrote to tell whether a point is in a circle, with no PyTorch."""

import argparse
from pathlib import Path

import numpy as np
import onnxruntime


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("folder", type=Path)
    folder = parser.parse_args().folder

    session = onnxruntime.InferenceSession(folder / "gradients.onnx")
    weights = dict(np.load(folder / "weights.npz"))
    wanted = ["loss", *(f"{name}_grad" for name in weights)]
    random = np.random.default_rng(0)
    for step in range(1001):
        points = random.standard_normal((256, 2), np.float32)
        labels = (np.linalg.norm(points, axis=1) < 1.2).astype(np.int64)
        loss, *gradients = session.run(wanted, {"input": points, "labels": labels, **weights})
        for weight, gradient in zip(weights.values(), gradients, strict=True):
            weight -= 0.3 * gradient
        if step % 200 == 0:
            print(f"step {step}: loss {loss:.4f}")
    np.savez(folder / "trained.npz", **weights)


if __name__ == "__main__":
    main()
