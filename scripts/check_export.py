"""Checks `yolotrain export` against reference values: those in tests/fixtures, or YOLOv5's in the given folder.

pip install onnx onnxruntime opencv-python-headless safetensors
python scripts/check_export.py target/release/yolotrain [../shared]
"""

import argparse
import ast
import json
import subprocess
import sys
import tempfile
from collections.abc import Callable, Iterator
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import cv2
import numpy as np
import onnx
import onnxruntime
from numpy.typing import NDArray
from safetensors import safe_open
from safetensors.numpy import load_file

Array = NDArray[Any]
Export = Callable[..., Path]
Checks = Iterator[tuple[str, bool]]
TOLERANCE = 0.005
FIXTURE = Path(__file__).resolve().parent.parent / "tests/fixtures/yolov5"


@dataclass
class Reference:
    weights: Path
    # Holds forward.safetensors and step.json.
    folder: Path
    entries: int
    classes: int
    first_and_last_name: tuple[str, str]


def open_session(path: Path) -> Any:
    onnx.checker.check_model(path, full_check=True)
    return onnxruntime.InferenceSession(path, providers=["CPUExecutionProvider"])


def infer(session: Any, images: Array) -> Array:
    return np.asarray(session.run(["output0"], {"images": images})[0])


def close(what: str, found: Array, expected: Array) -> tuple[str, bool]:
    if found.shape != expected.shape:
        return f"{what}: shape {found.shape}, not {expected.shape}", False
    error = float(np.abs(found - expected).max())
    return f"{what}: largest error {error:.2g}", error <= TOLERANCE


def check_onnx(export: Export, reference: Reference) -> Checks:
    forward = load_file(reference.folder / "forward.safetensors")
    images, decoded = forward["images"].astype(np.float32) / 255, forward["decoded"]
    runtime = f"ONNX Runtime {onnxruntime.__version__}"

    path = export("fixed.onnx", "--imgsz", *map(str, images.shape[2:]))
    fixed = open_session(path)
    rows = np.concatenate([infer(fixed, image[None]) for image in images])
    yield close(f"{runtime}, fixed", rows, decoded)
    metadata = fixed.get_modelmeta().custom_metadata_map
    names = ast.literal_eval(metadata["names"])
    found = metadata["stride"], len(names), names[0], names[len(names) - 1]
    yield "metadata", found == ("32", reference.classes, *reference.first_and_last_name)

    network = cv2.dnn.readNetFromONNX(str(path))
    network.setInput(images[:1])
    yield close(f"OpenCV {cv2.__version__}", network.forward(), decoded[:1])

    dynamic = open_session(export("dynamic.onnx", "--dynamic"))
    yield close(f"{runtime}, dynamic", infer(dynamic, images), decoded)
    # A square reference cannot tell x from y in the grid.
    crop = np.ascontiguousarray(images[:1, :, 32:96])
    rows = infer(dynamic, crop)
    wide = open_session(export("wide.onnx", "--imgsz", "64", "128"))
    yield close("dynamic against fixed at 64 x 128", rows, infer(wide, crop))
    centres = rows[0, : 8 * 16, :2].reshape(8, 16, 2) / 8 - 0.5
    cells = np.stack(np.meshgrid(np.arange(16), np.arange(8)), axis=-1)
    yield "centres lie at their cells", bool(np.abs(centres - cells).max() <= 1)


def check_safetensors(export: Export, reference: Reference) -> Checks:
    path = export("weights.safetensors")
    tensors, step = load_file(path), json.loads((reference.folder / "step.json").read_text())
    named = len(tensors) == reference.entries and set(step["grad_norms"]) <= set(tensors)
    yield f"safetensors: {reference.entries} entries, under YOLOv5's names", named
    norms = step["start_norms"]
    found = [np.linalg.norm(tensors[name]) for name in norms]
    yield "safetensors: norms", np.allclose(found, list(norms.values()), rtol=1e-5)
    with safe_open(path, "np") as file:
        metadata = file.metadata()
    counts = json.loads(metadata["yaml"])["nc"], len(json.loads(metadata["names"]))
    yield "safetensors: metadata", counts == (reference.classes, reference.classes)


def main() -> int:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("binary", type=Path)
    parser.add_argument("shared", type=Path, nargs="?", help="holds weights/ and reference/")
    args = parser.parse_args()
    if args.shared:
        names = ("person", "toothbrush")
        reference = Reference(args.shared / "weights/yolov5n.pt", args.shared / "reference", 349, 80, names)
    else:
        reference = Reference(FIXTURE / "weights.pt", FIXTURE, 127, 3, ("class0", "class2"))

    failures = 0
    with tempfile.TemporaryDirectory() as folder:

        def export(name: str, *flags: str) -> Path:
            path = Path(folder, name)
            command = [args.binary.resolve(), "export", "--weights", reference.weights, *flags]
            subprocess.run([*command, "--output", path], check=True)
            return path

        for check in (check_onnx, check_safetensors):
            for what, passed in check(export, reference):
                print("PASS" if passed else "FAIL", what, flush=True)
                failures += not passed
    return 1 if failures else 0


if __name__ == "__main__":
    sys.exit(main())
