#!/usr/bin/env python3
"""Runs a Windows build under Wine: train, Ctrl-C, resume, validate, detect and export, then `doctor` and train on DX12.

Usage: windows_smoke.py YOLOTRAIN.EXE. `check_windows.sh wine` builds the program and calls this. DX12 needs an X
server, a Vulkan driver, and Microsoft's d3dcompiler_47.dll beside the program.
"""

import json
import math
import os
import random
import signal
import struct
import subprocess
import sys
import tempfile
import time
from pathlib import Path

SIDE = 64
EPOCHS = 6
# Blanks, letters outside the ANSI code page, and a path longer than Windows' old limit of 260 characters.
DATASET = "my data 犬"
DEEP = "/".join(["a rather long folder name"] * 11)


def write_sample(images: Path, labels: Path, index: int) -> None:
    """A BMP file with one bright square, and its label."""
    draw = random.Random(index)
    left, top, size, kind = draw.randrange(32), draw.randrange(32), draw.randrange(16, 32), index % 2
    colour = bytes([255 * kind, 0, 255 * (1 - kind)])
    rows = [
        bytes(3 * left) + (colour if top <= y < top + size else bytes(3)) * size + bytes(3 * (SIDE - left - size))
        for y in reversed(range(SIDE))
    ]
    header = struct.pack("<2sI4xIIiiHH24x", b"BM", 54 + 3 * SIDE * SIDE, 54, 40, SIDE, SIDE, 1, 24)
    (images / f"bild {index} ü.BMP").write_bytes(header + b"".join(rows))
    box = [(left + size / 2) / SIDE, (top + size / 2) / SIDE, size / SIDE, size / SIDE]
    (labels / f"bild {index} ü.txt").write_text(" ".join(map(str, [kind, *box])) + "\r\n")


def write_dataset(root: Path) -> None:
    images, labels = root / DEEP / "images", root / DEEP / "labels"
    images.mkdir(parents=True)
    labels.mkdir()
    for index in range(4):
        write_sample(images, labels, index)
    split = f"{DEEP}/images".replace("/", "\\")
    text = f"train: {split}\r\nval: {split}\r\nnames: [CON, 'a:b?']\r\n"
    (root / "data.yaml").write_text(text, encoding="utf-16")


class Program:
    def __init__(self, exe: Path, folder: Path) -> None:
        self.command = ["wine", str(exe)]
        self.folder = folder
        # Wine keeps its whole system in the prefix, so the cache and the saved device stay in there too.
        self.environment = os.environ | {
            "WINEPREFIX": str(folder / "wine"),
            "WINEDEBUG": "-all",
            "WINEDLLOVERRIDES": "mscoree=;mshtml=;d3dcompiler_47=n",
            "LC_ALL": "C.UTF-8",
            "YOLOTRAIN_OFFLINE": "1",
        }

    def start(self, *args: str) -> subprocess.Popen[str]:
        return subprocess.Popen(
            [*self.command, *args],
            cwd=self.folder,
            env=self.environment,
            stdin=subprocess.DEVNULL,
            stdout=subprocess.PIPE,
            stderr=subprocess.STDOUT,
            encoding="utf-8",
            errors="replace",
        )

    def run(self, *args: str) -> str:
        return finish(self.start(*args), 0)


def finish(process: subprocess.Popen[str], code: int) -> str:
    output, _ = process.communicate()
    if process.returncode != code:
        sys.exit(f"FAIL {process.args!r}: exit code {process.returncode}, not {code}\n{output}")
    return output


def expect(claim: str, holds: bool) -> None:
    print("PASS" if holds else "FAIL", claim, flush=True)
    if not holds:
        sys.exit(1)


def check_cpu(program: Program) -> None:
    data = f"{DATASET}\\data.yaml"
    whole, broken = program.folder / "runs/train/whole", program.folder / "runs/train/broken"
    small = ["--imgsz", str(SIDE), "--device", "cpu"]
    train = ["--data", data, "--weights=", "--cfg", "tiny", "--epochs", str(EPOCHS), "--batch-size", "2", *small]

    expect("devices lists what auto takes", "auto takes" in program.run("devices"))
    program.run(*train, "--name", "whole")
    expect("training ends with a report", "map50" in json.loads((whole / "metrics.json").read_text("utf-8")))

    process = program.start(*train, "--name", "broken", "--noplots")
    while process.poll() is None and not (broken / "weights/last.mpk").exists():
        time.sleep(0.02)
    # Wine turns this signal into the console's CTRL_C_EVENT.
    process.send_signal(signal.SIGINT)
    expect("Ctrl-C saves and gives the command that resumes", "--resume" in finish(process, 130))
    program.run("--resume", "runs\\train\\broken\\weights\\last.mpk")
    expect("resuming gives the same results", len({(run / "results.csv").read_text() for run in (whole, broken)}) == 1)

    best = ["--weights", "runs\\train\\whole\\weights\\best.mpk"]
    program.run("val", *best, "--data", data, *small)
    expect("val writes its metrics", (program.folder / "runs/val/exp/metrics.json").is_file())
    source = f"{DATASET}/{DEEP}/images/*.bmp".replace("/", "\\")
    program.run("detect", *best, "--source", source, "--conf-thres", "0", "--max-det", "20", "--save-crop", *small)
    expect("detect crops classes that Windows forbids as names", any(program.folder.glob("runs/detect/exp/crops/*/*")))
    program.run("export", *best, "--format", "onnx", "--imgsz", str(SIDE), "--output", "model.onnx")
    expect("export writes its file", (program.folder / "model.onnx").is_file())


def check_dx12(program: Program) -> None:
    # Wine finds its DXGI adapters through OpenGL unless told otherwise.
    setting = ["wine", "reg", "add", r"HKCU\Software\Wine\Direct3D", "/v", "renderer", "/d", "vulkan", "/f"]
    subprocess.run(setting, env=program.environment, check=True, capture_output=True)
    on_dx12 = ["--cfg", "tiny", "--api", "dx12", "--device", "0"]

    said = program.run("doctor", *on_dx12)
    print(said)
    expect("doctor passes on DX12", "DX12, WGSL" in said and "PASS: all" in said)
    expect("it says that the better shader compiler is missing", "dxcompiler.dll is missing" in said)

    train = ["--data", f"{DATASET}\\data.yaml", "--weights=", "--imgsz", str(SIDE), "--batch-size", "2", "--noplots"]
    train += ["--epochs", "2"]
    expect("it trains on DX12", "DX12, WGSL" in program.run(*train, *on_dx12, "--name", "dx12"))
    program.run(*train, "--cfg", "tiny", "--device", "cpu", "--name", "cpu")
    tables = [(program.folder / f"runs/train/{name}/results.csv").read_text() for name in ("dx12", "cpu")]
    found, expected = ([float(cell) for row in it.splitlines()[1:] for cell in row.split(",")[1:4]] for it in tables)
    close = [math.isclose(a, b, rel_tol=1e-3) for a, b in zip(found, expected, strict=True)]
    expect("its losses are the CPU's", close == [True] * 6)


def main() -> None:
    if len(sys.argv) != 2:
        sys.exit(__doc__)
    with tempfile.TemporaryDirectory() as folder:
        write_dataset(Path(folder) / DATASET)
        program = Program(Path(sys.argv[1]).resolve(), Path(folder))
        try:
            check_cpu(program)
            check_dx12(program)
        finally:
            subprocess.run(["wineserver", "--wait"], env=program.environment, check=False)


if __name__ == "__main__":
    main()
