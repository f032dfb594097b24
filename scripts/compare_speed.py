"""Measures the table in docs/performance.md: yolotrain, and PyTorch on the same machine.

usage: compare_speed.py YOLOTRAIN COCO128_DATA_YAML [--torch SCRIPT]

SCRIPT times YOLOv5s in PyTorch. Called with `cuda 16` or `cpu 16`, it prints lines of the form
`RESULT torch NAME batch 16 median X ms Y img/s`. GPU memory is read from nvidia-smi where that exists.
"""

import argparse
import json
import os
import re
import shutil
import subprocess
import sys
import tempfile
import time
from dataclasses import dataclass
from pathlib import Path
from typing import Any

REPEATS = 24


@dataclass
class Training:
    first_step_seconds: float
    images_per_second: float
    gpu_gib: float | None


def gpu_memory() -> float | None:
    if shutil.which("nvidia-smi") is None:
        return None
    query = ["nvidia-smi", "--query-gpu=memory.used", "--format=csv,noheader,nounits"]
    return float(subprocess.check_output(query, text=True).split()[0]) / 1024


def list_repeatedly(data: Path, folder: Path) -> int:
    """Writes data.yaml with every image listed many times, and returns the length of an epoch."""
    images = data.parent / "images" / "train2017"
    listed = [f"{path}\n" for path in sorted(images.glob("*.jpg"))] * REPEATS
    (folder / "train.txt").write_text("".join(listed))
    text = data.read_text()
    (folder / "data.yaml").write_text(
        f"train: train.txt\nval: {json.dumps(str(images))}\n{text[text.index('names:') :]}"
    )
    return len(listed)


def train(program: Path, folder: Path, images: int, batch: int) -> Training:
    """Times the second epoch between the lines that end the first and the second, then stops the run."""
    command = [str(program), "--data", str(folder / "data.yaml"), "--weights=", "--cfg", "yolov5s", "--device", "gpu"]
    command += ["--epochs", "100", "--noval", "--batch-size", str(batch), "--project", str(folder / "runs")]
    before, after, seen = gpu_memory(), None, {}
    start = time.perf_counter()
    with subprocess.Popen(command, stderr=subprocess.PIPE, text=True) as run:
        for line in run.stderr or []:
            print(line, end="", file=sys.stderr)
            if mark := re.search(r"First step|Epoch +\d+(?=/100 +box)", line):
                seen[mark[0].split()[-1]] = time.perf_counter()
                if "2" in seen:
                    after = gpu_memory()
                    run.kill()
                    break
    if "2" not in seen:
        sys.exit("the run ended before its second epoch")
    used = None if before is None or after is None else after - before
    return Training(seen["step"] - start, images / (seen["2"] - seen["1"]), used)


def bench(program: Path, *flags: str) -> Any:
    return json.loads(subprocess.check_output([str(program), "bench", "--json", *flags]))


def torch_times(script: Path | None) -> dict[str, float]:
    """Milliseconds for a batch of 16, by name."""
    if script is None:
        return {}
    text = "".join(subprocess.check_output([sys.executable, script, on, "16"], text=True) for on in ("cuda", "cpu"))
    print(text, file=sys.stderr)
    return {name: float(ms) for name, ms in re.findall(r"RESULT torch (.+) batch 16 median ([\d.]+) ms", text)}


def show(measure: str, unit: str, ours: float | None, theirs: float | None = None) -> None:
    cells = ["" if value is None else f"{value:.{0 if value > 100 else 2}f} {unit}" for value in (ours, theirs)]
    print(f"| {measure} | {cells[0]} | {cells[1]} |")


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("program", type=Path)
    parser.add_argument("data", type=Path)
    parser.add_argument("--torch", type=Path)
    args = parser.parse_args()
    program, data = args.program.resolve(), args.data.resolve()
    with tempfile.TemporaryDirectory() as name:
        folder = Path(name)
        # Empty caches, ours and the drivers', make the first run a cold one.
        for variable in ("YOLOTRAIN_CACHE_DIR", "__GL_SHADER_DISK_CACHE_PATH", "MESA_SHADER_CACHE_DIR"):
            (folder / variable).mkdir()
            os.environ[variable] = str(folder / variable)
        images = list_repeatedly(data, folder)
        cold, large = (train(program, folder, images, batch) for batch in (16, 64))
        warm = train(program, folder, images, 16)
        mixed = bench(program, "--only", "step,loader,cpu", "--data", str(folder / "data.yaml"))
        plain, single = (bench(program, "--only", "step", flag) for flag in ("--no-matrix", "--no-amp"))
    theirs = torch_times(args.torch)
    print(f"{mixed['device']}, {os.cpu_count()} cores\n\n| measure | yolotrain | PyTorch |\n|-|-|-|")
    show("end to end, batch 16", "img/s", warm.images_per_second)
    show("end to end, batch 64", "img/s", large.images_per_second)
    show(f"step, {mixed['kernels']}", "ms", mixed["step"]["ms"], theirs.get("amp-channels-last replay"))
    show(f"step, {plain['kernels']}", "ms", plain["step"]["ms"])
    show(f"step, {single['kernels']}", "ms", single["step"]["ms"], theirs.get("f32 replay"))
    show("GPU memory, batch 16", "GiB", warm.gpu_gib)
    show("GPU memory, batch 64", "GiB", large.gpu_gib)
    show("loader", "img/s", mixed["loader"]["images_per_second"])
    cpu = theirs.get("cpu eval")
    show("CPU inference", "img/s", mixed["cpu_inference"]["images_per_second"], cpu and 16_000 / cpu)
    show("launch to first step, warm", "s", warm.first_step_seconds)
    show("launch to first step, cold", "s", cold.first_step_seconds)


if __name__ == "__main__":
    main()
