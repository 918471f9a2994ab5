"""Measures a model's accuracy on the test split."""

import json
import os
import sys
from pathlib import Path

import torch


def main() -> None:
    data = json.loads((Path(sys.argv[1]) / "test.json").read_text())
    model = torch.jit.load(sys.argv[2])
    predictions = model(torch.tensor(data["points"])).argmax(dim=1)
    accuracy = (predictions == torch.tensor(data["labels"])).float().mean().item()
    print(f"accuracy {accuracy:.3f} with {sys.argv[2]}")
    Path(os.environ["PODWRIGHT_VALUES"]).write_text(f"accuracy={accuracy:.3f}\n")


if __name__ == "__main__":
    main()
