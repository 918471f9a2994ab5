"""Trains a small classifier, saves it, and reports its validation loss as a value."""

import argparse
import json
import os
from pathlib import Path

import torch
from torch.nn.functional import cross_entropy


def load(path: Path) -> tuple[torch.Tensor, torch.Tensor]:
    data = json.loads(path.read_text())
    return torch.tensor(data["points"]), torch.tensor(data["labels"])


def main() -> None:
    parser = argparse.ArgumentParser()
    parser.add_argument("--data", type=Path, required=True)
    parser.add_argument("--lr", type=float, required=True)
    parser.add_argument("--steps", type=int, required=True)
    parser.add_argument("--output", type=Path, required=True)
    arguments = parser.parse_args()

    torch.manual_seed(0)
    torch.set_num_threads(1)
    model = torch.nn.Sequential(torch.nn.Linear(2, 32), torch.nn.ReLU(), torch.nn.Linear(32, 2))
    points, labels = load(arguments.data / "train.json")
    for step in range(arguments.steps):
        loss = cross_entropy(model(points), labels)
        model.zero_grad()
        loss.backward()
        with torch.no_grad():
            for parameter in model.parameters():
                parameter -= arguments.lr * parameter.grad
        if step % 100 == 0:
            print(f"step {step}: loss {loss.item():.4f}", flush=True)

    points, labels = load(arguments.data / "validation.json")
    validation_loss = cross_entropy(model(points), labels).item()
    print(f"validation loss {validation_loss:.4f}")
    torch.jit.trace(model, points).save(str(arguments.output / "model.pt"))
    Path(os.environ["PODWRIGHT_VALUES"]).write_text(f"loss={validation_loss:.4f}\n")


if __name__ == "__main__":
    main()
