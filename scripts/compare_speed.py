"""Measures the tables in docs/performance.md and docs/multi-gpu.md, and prints each row as it is measured.

The parts `torch` and `onnx` time PyTorch with CUDA and ONNX Runtime, which this Python must then have. `ranks` needs
a build with MPI. GPU memory is read from nvidia-smi where that exists.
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
VALIDATION_REPEATS = 39
MODELS = ["yolov8s", "yolo11s", "yolo26s", "yolov7-tiny"]
USUAL_PARTS = ["training", "steps", "families", "validation"]
OTHER_PARTS = ["torch", "onnx", "ranks"]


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


def show(measure: str, unit: str, *values: float | None) -> None:
    cells = [f"{value:.{0 if value > 100 else 2}f}" for value in values if value is not None]
    print(f"| {measure} | {', '.join(cells)} {unit} |", flush=True)


def script(name: str, *arguments: str) -> Any:
    return json.loads(subprocess.check_output([sys.executable, str(Path(__file__).with_name(name)), *arguments]))


class Measures:
    def __init__(self, program: Path, data: Path, weights: str, folder: Path) -> None:
        """Writes a dataset with many copies of each image into `folder`."""
        self.program, self.weights, self.folder = str(program), weights, folder
        for kind in ("images", "labels"):
            for copy in range(VALIDATION_REPEATS):
                part = "train" if copy < REPEATS else "more"
                shutil.copytree(data.parent / kind / "train2017", folder / kind / part / str(copy))
        names = data.read_text().partition("names:")[2]
        self.data = str(folder / "data.yaml")
        Path(self.data).write_text(f"train: images/train\nval: images/train/0\ntest: images\nnames:{names}")
        self.images = len(list(folder.glob("images/train/*/*.jpg")))

    def train(self, *flags: str, epochs: int = 2, model: str = "yolov5s", ranks: int = 1) -> Training:
        """Times epochs by the lines that end them, and stops the run after that many."""
        command = ["mpirun", "-n", str(ranks)] if ranks > 1 else []
        command += [self.program, "--data", self.data, "--weights=", "--cfg", model, "--device", "gpu"]
        command += ["--epochs", "100", "--project", str(self.folder / "runs"), *flags]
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
                        # Killing mpirun would leave its ranks running.
                        (run.terminate if ranks > 1 else run.kill)()
                        run.communicate()
                        result.images_per_second = self.images / (ends[1] - ends[0])
                        return result
        sys.exit("the run ended early")

    def bench(self, *flags: str, **variables: str) -> Any:
        command = [self.program, "bench", "--json", *flags]
        return json.loads(subprocess.check_output(command, env=os.environ | variables))

    def training(self) -> None:
        show("launch to first step, cold", "s", self.train("--noval").first_step_seconds)
        for size in ("16", "64"):
            run = self.train("--noval", "--batch", size)
            show(f"launch to first step, warm, batch {size}", "s", run.first_step_seconds)
            show(f"end to end, batch {size}", "img/s", run.images_per_second)
            show(f"GPU memory, batch {size}", "GiB", run.gpu[-1])
        # Linux only. The program inherits this process's cores.
        cores = sorted(os.sched_getaffinity(0))
        for count, flags in ((6, []), (6, ["--cache", "off"]), (len(cores), ["--cache", "off"])):
            os.sched_setaffinity(0, cores[:count])
            show(f"end to end, {count} cores {flags}", "img/s", self.train("--noval", *flags).images_per_second)

    def steps(self) -> None:
        for flags, variables in (
            ([], {}),
            (["--no-matrix"], {}),
            (["--no-matrix"], {"YOLOTRAIN_WGSL": "1"}),
            (["--no-amp"], {}),
        ):
            result = self.bench("--only", "step", *flags, **variables)
            show(f"step, {result['device']}, {result['kernels']}", "ms", result["step"]["ms"])
        for repeats in ("", "0", "6", "10", "18"):
            step = self.bench("--only", "step", YOLOTRAIN_REPEATS=repeats)["step"]
            figures = step["ms"], step["bytes_moved"] / 1e9, step["memory_bytes"] / 2**30
            show(f"step, {step['repeats']} repeats{'' if repeats else ' (measured)'}", "ms, GB moved, GiB", *figures)

    def families(self) -> None:
        for model, size in [(model, "16") for model in MODELS] + [(MODELS[0], "64")]:
            run = self.train("--noval", "--optimizer", "SGD", "--batch", size, model=model)
            show(f"{model}, end to end, batch {size}", "img/s", run.images_per_second)
            show(f"{model}, GPU memory, batch {size}", "GiB", run.gpu[-1])
        for model in [*MODELS, "yolov7"]:
            show(f"{model}, step", "ms", self.bench("--only", "step", "--cfg", model)["step"]["ms"])

    def validation(self) -> None:
        run = self.train(epochs=10)
        show("end to end, validating on the CPU", "img/s", run.images_per_second)
        show("GPU memory by epoch", "GiB", *run.gpu)
        show("host memory by epoch", "GiB", *run.host)
        command = [self.program, "val", "--weights", self.weights, "--data", self.data, "--task", "test", "--json"]
        command += ["--device", "gpu", "--half", "--project", str(self.folder / "runs")]
        for start in ("cold", "warm"):
            began = time.perf_counter()
            images = json.loads(subprocess.check_output(command))["images"]
            show(f"val of {images} images, launch to exit, {start}", "s", time.perf_counter() - began)
        show("CPU inference", "img/s", self.bench("--only", "cpu")["cpu_inference"]["images_per_second"])

    def torch(self) -> None:
        for name, milliseconds in script("torch_speed.py", "--batch-size", "16", "--json").items():
            show(f"PyTorch, {name}, batch 16", "ms", milliseconds)

    def onnx(self) -> None:
        """An untrained model is as fast as a trained one."""
        command = [self.program, "--data", self.data, "--weights=", "--cfg", "yolov5s", "--epochs", "1", "--noplots"]
        subprocess.run([*command, "--project", str(self.folder), "--name", "onnx"], check=True, stdout=sys.stderr)
        weights = self.folder / "onnx/weights/last.mpk"
        subprocess.run([self.program, "export", "--weights", str(weights)], check=True, stdout=sys.stderr)
        show("ONNX Runtime, CPU inference", "img/s", script("onnx_speed.py", str(weights.with_suffix(".onnx"))))

    def ranks(self) -> None:
        for ranks in (1, 2):
            run = self.train("--noval", "--batch", "64", ranks=ranks)
            show(f"end to end, batch 64 in all, ranks: {ranks}", "img/s", run.images_per_second)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("program", type=Path)
    parser.add_argument("data", type=Path, help="COCO128's data.yaml")
    parser.add_argument("--weights", default="yolov5n.pt", help="the model that `val` is timed with")
    parser.add_argument("--parts", nargs="+", choices=USUAL_PARTS + OTHER_PARTS, default=USUAL_PARTS)
    args = parser.parse_args()
    with tempfile.TemporaryDirectory() as name:
        folder = Path(name)
        # Empty caches, ours and the drivers', make the first run a cold one.
        for variable in ("YOLOTRAIN_CACHE_DIR", "__GL_SHADER_DISK_CACHE_PATH", "MESA_SHADER_CACHE_DIR"):
            (folder / variable).mkdir()
            os.environ[variable] = str(folder / variable)
        measures = Measures(args.program.resolve(), args.data.resolve(), args.weights, folder)
        print(f"| measure, with {os.cpu_count()} cores | |\n|-|-|")
        for part in args.parts:
            getattr(measures, part)()


if __name__ == "__main__":
    main()
