#!/usr/bin/env python3
"""Kills a CPU run at random moments, resumes it each time, and compares its results with an unbroken run's.

After every kill each checkpoint must load, and results.csv must have lost no row.
"""

import argparse
import os
import random
import subprocess
import sys
import tempfile
import time
from pathlib import Path

FLAGS = "--data shapes.yaml --weights= --cfg tiny.yaml --imgsz 64 --fraction 0.1 --batch-size 4 --device cpu --noplots"
# Saving after nearly every batch makes many kills land inside a write.
FLAGS += " --save-minutes 0 --patience 0 --project ."


def rows(run: Path) -> list[str]:
    results = run / "results.csv"
    return results.read_text().splitlines()[1:] if results.exists() else []


def finish(command: list[str]) -> None:
    result = subprocess.run(command, capture_output=True, text=True, check=False)
    if result.returncode != 0:
        sys.exit(f"FAIL: {' '.join(command)} exited with {result.returncode}:\n{result.stderr}")


def is_killed(command: list[str], seconds: float) -> bool:
    """Runs a command for that long, and says whether it was still going."""
    with subprocess.Popen(command, stdout=subprocess.DEVNULL, stderr=subprocess.PIPE, text=True) as process:
        try:
            errors = process.communicate(timeout=seconds)[1]
        except subprocess.TimeoutExpired:
            process.kill()
            return True
    if process.returncode != 0:
        sys.exit(f"FAIL: {' '.join(command)} exited with {process.returncode}:\n{errors}")
    return False


def compare(program: str, run: Path) -> None:
    for name in ["results.csv", "weights/best.mpk"]:
        if (run / name).read_bytes() != Path("unbroken", name).read_bytes():
            sys.exit(f"FAIL: {run / name} differs from the unbroken run's")
    finish([program, "--resume", str(run)])


def check(program: str, kills: int, epochs: int, chance: random.Random) -> None:
    start = [program, *FLAGS.split(), "--epochs", str(epochs), "--exist-ok", "--name"]
    began = time.monotonic()
    finish([*start, "unbroken"])
    longest = 2 * (time.monotonic() - began) / epochs

    done = runs = 0
    while done < kills:
        runs += 1
        run = Path(f"killed{runs}")
        seen: set[Path] = set()
        command = [*start, run.name]
        while done < kills:
            before = len(rows(run))
            if not is_killed(command, chance.uniform(0, longest)):
                break
            done += 1
            checkpoints, after = set(run.glob("weights/*.mpk")), rows(run)
            if not seen <= checkpoints or len(after) < before or after != rows(Path("unbroken"))[: len(after)]:
                sys.exit(f"FAIL: kill {done} cost {run} a checkpoint or a row")
            for checkpoint in checkpoints:
                finish([program, "convert", str(checkpoint), "loaded.mpk"])
            seen = checkpoints
            if run / "weights/last.mpk" in seen:
                command = [program, "--resume", str(run)]
            print(f"kill {done}: {run} has {len(after)} epochs", flush=True)
        finish(command)
        compare(program, run)
    print(f"PASS: {kills} kills in {runs} runs; results.csv and best.mpk equal the unbroken run's")


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("program", type=Path, help="the yolotrain binary")
    parser.add_argument("--kills", type=int, default=50)
    parser.add_argument("--epochs", type=int, default=12)
    parser.add_argument("--seed", type=int, default=0)
    arguments = parser.parse_args()
    program, here = str(arguments.program.resolve()), Path.cwd()
    with tempfile.TemporaryDirectory() as scratch:
        os.environ.update(YOLOTRAIN_CACHE_DIR=str(Path(scratch, "cache")), YOLOTRAIN_OFFLINE="1")
        os.chdir(scratch)
        try:
            check(program, arguments.kills, arguments.epochs, random.Random(arguments.seed))
        finally:
            os.chdir(here)


if __name__ == "__main__":
    main()
