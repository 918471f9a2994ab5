"""Picks the cell with the lowest loss, and passes on its rate and its model as values."""

import json
import math
import os
import sys
from pathlib import Path


def main() -> None:
    cells = json.loads(Path(sys.argv[1]).read_text())
    # Values are text, and a training that has diverged reports "nan".
    usable = [cell for cell in cells if math.isfinite(float(cell["values"]["loss"]))]
    if not usable:
        sys.exit("every training diverged")
    best = min(usable, key=lambda cell: float(cell["values"]["loss"]))
    print(f"the best of {len(cells)} is {best['name']}")
    Path(os.environ["PODWRIGHT_VALUES"]).write_text(f"lr={best['matrix']['lr']}\nmodel={best['output']}/model.pt\n")


if __name__ == "__main__":
    main()
