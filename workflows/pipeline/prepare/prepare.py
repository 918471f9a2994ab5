"""Writes points in a square, each labelled by whether it lies in a circle."""

import json
import random
import sys
from pathlib import Path

SIZES = {"train": 512, "validation": 256, "test": 256}


def main() -> None:
    generator = random.Random(0)
    for split, size in SIZES.items():
        points = [[generator.uniform(-1, 1), generator.uniform(-1, 1)] for _ in range(size)]
        labels = [int(x * x + y * y < 0.6) for x, y in points]
        (Path(sys.argv[1]) / f"{split}.json").write_text(json.dumps({"points": points, "labels": labels}))
        print(f"{split}: {size} points")


if __name__ == "__main__":
    main()
