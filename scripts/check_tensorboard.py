#!/usr/bin/env python3
"""Reads a run's events with TensorBoard's own reader and compares them with its results.csv.

Usage: check_tensorboard.py RUN_FOLDER, for a run that validated every epoch. Needs `pip install tensorboard`.
"""

import csv
import math
import sys
from pathlib import Path

from tensorboard.backend.event_processing.event_accumulator import EventAccumulator


def main(folder: Path) -> None:
    with (folder / "results.csv").open(newline="") as file:
        rows = list(csv.DictReader(file, skipinitialspace=True))
    if not rows:
        sys.exit("FAIL: results.csv has no rows")
    events = EventAccumulator(str(folder), size_guidance={"scalars": 0}).Reload()
    tags = [column for column in rows[0] if column != "epoch"]
    if sorted(events.Tags()["scalars"]) != sorted(tags):
        sys.exit(f"FAIL: the tags are {events.Tags()['scalars']}, but the columns are {tags}")
    for tag in tags:
        scalars = events.Scalars(tag)
        if [scalar.step for scalar in scalars] != [int(row["epoch"]) for row in rows]:
            sys.exit(f"FAIL: {tag} does not have each epoch once")
        for scalar, row in zip(scalars, rows):
            # The table has five significant digits.
            if not math.isclose(scalar.value, float(row[tag]), rel_tol=1e-4):
                sys.exit(f"FAIL: {tag} at epoch {scalar.step} is {scalar.value}, but {row[tag]} in results.csv")
    print(f"PASS: {len(tags)} tags over {len(rows)} epochs equal results.csv")


if __name__ == "__main__":
    if len(sys.argv) != 2:
        sys.exit(__doc__)
    main(Path(sys.argv[1]))
