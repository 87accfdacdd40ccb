"""Writes a classifier's gradient graph and first weights into a folder, for train_with_numpy.py."""

import argparse
from pathlib import Path
from typing import Any

import numpy as np
import torch

from torch_ort.training import export_gradient_graph


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("folder", type=Path)
    folder = parser.parse_args().folder
    folder.mkdir(parents=True, exist_ok=True)

    torch.manual_seed(0)
    model = torch.nn.Sequential(torch.nn.Linear(2, 32), torch.nn.ReLU(), torch.nn.Linear(32, 2))
    examples = torch.randn(4, 2), torch.randint(2, (4,))
    export_gradient_graph(model, torch.nn.CrossEntropyLoss(), *examples, folder / "gradients.onnx")
    weights: dict[str, Any] = {name: x.detach().numpy() for name, x in model.named_parameters()}
    np.savez(folder / "weights.npz", **weights)


if __name__ == "__main__":
    main()
