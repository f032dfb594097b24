"""Measures the tables in docs/performance.md: yolotrain, and PyTorch on the same machine.

usage: compare_speed.py YOLOTRAIN COCO128_DATA_YAML [--torch]

`--torch` fills in PyTorch's column by running torch_speed.py with this Python, which then needs PyTorch with CUDA.
GPU memory is read from nvidia-smi where that exists.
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
MODELS = ["yolov8s", "yolo11s", "yolo26s", "yolov7-tiny"]


@dataclass
class Training:
    first_step_seconds: float
    # Of the second epoch.
    images_per_second: float
    # In GiB, at the end of each epoch.
    gpu: list[float | None]
    host: list[float | None]


def host_memory(process: int) -> float | None:
    status = Path(f"/proc/{process}/status")
    resident = re.search(r"VmRSS:\s+(\d+) kB", status.read_text()) if status.exists() else None
    return int(resident[1]) / 2**20 if resident else None


def gpu_memory() -> float | None:
    if shutil.which("nvidia-smi") is None:
        return None
    query = ["nvidia-smi", "--query-gpu=memory.used", "--format=csv,noheader,nounits"]
    return float(subprocess.check_output(query, text=True).split()[0]) / 1024


def copy_repeatedly(data: Path, folder: Path) -> int:
    """Writes a dataset with many copies of each image, and returns the length of an epoch."""
    for kind in ("images", "labels"):
        for copy in range(REPEATS):
            shutil.copytree(data.parent / kind / "train2017", folder / kind / str(copy))
    names = data.read_text().partition("names:")[2]
    (folder / "data.yaml").write_text(f"train: images\nval: images/0\nnames:{names}")
    return len(list(folder.glob("images/*/*.jpg")))


def train(program: Path, folder: Path, images: int, *flags: str, epochs: int = 2, model: str = "yolov5s") -> Training:
    """Times epochs by the lines that end them, and stops the run after that many."""
    command = [str(program), "--data", str(folder / "data.yaml"), "--weights=", "--cfg", model, "--device", "gpu"]
    command += ["--epochs", "100", "--project", str(folder / "runs"), *flags]
    result, ends = Training(0, 0, [], []), []
    before, start = gpu_memory(), time.perf_counter()
    with subprocess.Popen(command, stderr=subprocess.PIPE, text=True) as run:
        for line in run.stderr or []:
            print(line, end="", file=sys.stderr)
            if line.startswith("First step"):
                result.first_step_seconds = time.perf_counter() - start
            elif re.match(r"Epoch +\d+/100 +box", line):
                ends.append(time.perf_counter())
                result.host.append(host_memory(run.pid))
                used = gpu_memory()
                result.gpu.append(None if used is None or before is None else used - before)
                if len(ends) == epochs:
                    run.kill()
                    result.images_per_second = images / (ends[1] - ends[0])
                    return result
    sys.exit("the run ended early")


def on_six_cores(program: Path, folder: Path, images: int, *flags: str) -> Training:
    """Linux only. The program inherits this process's cores."""
    cores = os.sched_getaffinity(0)
    os.sched_setaffinity(0, sorted(cores)[:6])
    result = train(program, folder, images, "--noval", *flags)
    os.sched_setaffinity(0, cores)
    return result


def bench(program: Path, *flags: str) -> Any:
    return json.loads(subprocess.check_output([str(program), "bench", "--json", *flags]))


def torch_times() -> dict[str, float]:
    """Milliseconds for a batch of 16, by name."""
    script = Path(__file__).with_name("torch_speed.py")
    return dict(json.loads(subprocess.check_output([sys.executable, str(script), "--batch-size", "16", "--json"])))


def show(measure: str, unit: str, ours: float | None, theirs: float | None = None) -> None:
    cells = ["" if value is None else f"{value:.{0 if value > 100 else 2}f} {unit}" for value in (ours, theirs)]
    print(f"| {measure} | {cells[0]} | {cells[1]} |")


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("program", type=Path)
    parser.add_argument("data", type=Path)
    parser.add_argument("--torch", action="store_true")
    args = parser.parse_args()
    program, data = args.program.resolve(), args.data.resolve()
    with tempfile.TemporaryDirectory() as name:
        folder = Path(name)
        # Empty caches, ours and the drivers', make the first run a cold one.
        for variable in ("YOLOTRAIN_CACHE_DIR", "__GL_SHADER_DISK_CACHE_PATH", "MESA_SHADER_CACHE_DIR"):
            (folder / variable).mkdir()
            os.environ[variable] = str(folder / variable)
        images = copy_repeatedly(data, folder)
        cold, warm, large = (train(program, folder, images, "--noval", "--batch", size) for size in ("16", "16", "64"))
        uncached = train(program, folder, images, "--noval", "--cache", "off")
        six = [on_six_cores(program, folder, images, *flags) for flags in ([], ["--cache", "off"])]
        plainly = ["--noval", "--optimizer", "SGD"]
        others = {model: train(program, folder, images, *plainly, model=model) for model in MODELS}
        others["yolov8s, batch 64"] = train(program, folder, images, *plainly, "--batch", "64", model="yolov8s")
        steps = {model: bench(program, "--only", "step", "--cfg", model)["step"]["ms"] for model in MODELS}
        long = train(program, folder, images, epochs=10)
        mixed = bench(program, "--only", "step,loader,cpu", "--data", str(folder / "data.yaml"))
        plain, single = (bench(program, "--only", "step", flag) for flag in ("--no-matrix", "--no-amp"))
    theirs = torch_times() if args.torch else {}
    print(f"{mixed['device']}, {os.cpu_count()} cores\n\n| measure | yolotrain | PyTorch |\n|-|-|-|")
    show("end to end, batch 16", "img/s", warm.images_per_second)
    show("end to end, batch 64", "img/s", large.images_per_second)
    show("end to end, batch 16, no cache", "img/s", uncached.images_per_second)
    show("end to end, 6 cores", "img/s", six[0].images_per_second)
    show("end to end, 6 cores, no cache", "img/s", six[1].images_per_second)
    show(f"step, {mixed['kernels']}", "ms", mixed["step"]["ms"], theirs.get("mixed replay"))
    show(f"step, {plain['kernels']}", "ms", plain["step"]["ms"])
    show(f"step, {single['kernels']}", "ms", single["step"]["ms"], theirs.get("f32 replay"))
    for precision in ("mixed", "f32") if theirs else ():
        show(f"step, {precision}, launched from Python", "ms", None, theirs[f"{precision} eager"])
        show(f"step, {precision}, torch.compile", "ms", None, theirs[f"{precision} compiled"])
    show("GPU memory, batch 16", "GiB", warm.gpu[-1])
    show("GPU memory, batch 64", "GiB", large.gpu[-1])
    show("loader", "img/s", mixed["loader"]["images_per_second"])
    cpu = theirs.get("cpu inference")
    show("CPU inference", "img/s", mixed["cpu_inference"]["images_per_second"], cpu and 16_000 / cpu)
    show("launch to first step, warm", "s", warm.first_step_seconds)
    show("launch to first step, cold", "s", cold.first_step_seconds)
    for model, result in others.items():
        show(f"{model}, end to end", "img/s", result.images_per_second)
        show(f"{model}, GPU memory", "GiB", result.gpu[-1])
    for model, milliseconds in steps.items():
        show(f"{model}, step", "ms", milliseconds)
    for where, samples in (("GPU", long.gpu), ("Host", long.host)):
        print(f"\n{where} GiB by epoch, with validation:", *(f"{gib:.2f}" for gib in samples if gib is not None))


if __name__ == "__main__":
    main()
