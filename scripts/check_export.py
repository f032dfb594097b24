"""Checks `yolotrain export` against reference values: those in tests/fixtures, or YOLOv5's in the given folder.

It also runs the samples in docs/export.md, and compares their detections with those of `yolotrain detect`.

pip install onnx onnxruntime opencv-python-headless safetensors
python scripts/check_export.py target/release/yolotrain [../shared]
"""

import argparse
import ast
import json
import re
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
ROOT = Path(__file__).resolve().parent.parent
FIXTURE = ROOT / "tests/fixtures/yolov5"


@dataclass
class Reference:
    weights: Path
    # Holds forward.safetensors and step.json.
    folder: Path
    entries: int
    classes: int
    first_and_last_name: tuple[str, str]


@dataclass
class Scene:
    """A model, and a photo in which it finds something at this size."""

    weights: Path
    photo: Path
    size: int
    is_ultralytics: bool = False
    has_two_heads: bool = False


# Left, top, right, bottom, confidence and the class's name.
Found = list[tuple[list[float], str]]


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


def sample(marker: str) -> str:
    """The block of Python in docs/export.md that holds `marker`."""
    blocks: list[str] = re.findall(r"```python\n(.*?)```", (ROOT / "docs/export.md").read_text("utf-8"), re.DOTALL)
    return next(block for block in blocks if marker in block).replace("photo.jpg", "photo.png")


def agree(what: str, found: Found, expected: Found) -> tuple[str, bool]:
    """Each detection of one that is clear of the threshold must be in the other, to a pixel and 0.01."""

    def has(side: Found, numbers: list[float], name: str) -> bool:
        limits = [1.0] * 4 + [0.01]
        return any(name == own and (np.abs(np.subtract(numbers, other)) <= limits).all() for other, own in side)

    sides = (found, expected), (expected, found)
    matches = [has(other, *one) for own, other in sides for one in own if one[0][4] > 0.3]
    return f"{what}: {len(found)} detections, and detect has {len(expected)}", bool(matches) and all(matches)


def check_scene(binary: Path, folder: Path, scene: Scene, with_ultralytics: bool) -> Checks:
    def yolotrain(*arguments: str) -> str:
        command = [str(binary), *arguments, "--weights", str(scene.weights.resolve())]
        return subprocess.run(command, cwd=folder, check=True, stdout=subprocess.PIPE, text=True).stdout

    def detect(*flags: str) -> Found:
        usual = ["--source", "photo.png", "--imgsz", str(scene.size), "--device", "cpu", "--nosave", "--json"]
        detections = json.loads(yolotrain("detect", *usual, *flags))["images"][0]["detections"]
        return [([*one["xyxy"], one["confidence"]], one["name"]) for one in detections]

    def python(code: str) -> Found:
        lines = subprocess.check_output([sys.executable, "-c", code], cwd=folder, text=True).splitlines()
        rows = [line.split(" ", 5) for line in lines if line[:1].isdigit()]
        return [([float(cell) for cell in row[:5]], row[5]) for row in rows]

    def predict(file: str, options: str = "") -> Found:
        return python(
            f"from ultralytics import YOLO; model = YOLO('{file}', task='detect')\n"
            f"for *numbers, kind in model('photo.png', verbose=False{options})[0].boxes.data.tolist():\n"
            "    print(*numbers, model.names[int(kind)])"
        )

    # Twice the model's size, and so much wider than high that it needs padding. Its pixels are doubled, so that
    # every program shrinks it to the same input: rounding alone can change which of two boxes NMS keeps.
    photo = cv2.imread(str(scene.photo))
    assert photo is not None
    photo = cv2.resize(photo, (scene.size, scene.size - 24))
    cv2.imwrite(str(folder / "photo.png"), photo.repeat(2, 0).repeat(2, 1))
    name, plain = scene.weights.name, detect()
    kinds = [[], ["--half"], ["--nms"], ["--nms", "--half", "--opset", "18"], ["--nms", "--agnostic-nms"]]
    for flags in kinds + [["--nms-free"]] * scene.has_two_heads:
        yolotrain("export", "--imgsz", str(scene.size), "--output", "best.onnx", *flags)
        onnx.checker.check_model(folder / "best.onnx", full_check=True)
        own = [flag for flag in flags if flag in ("--agnostic-nms", "--nms-free")]
        what, expected = " ".join([name, *flags]), detect(*own) if own else plain
        yield agree(f"the sample on {what}", python(sample("cv2.imread")), expected)
        if with_ultralytics and scene.is_ultralytics:
            yield agree(f"Ultralytics on {what}", predict("best.onnx"), expected)

    yolotrain("export", "--dynamic", "--nms", "--opset", "11", "--max-det", "500", "--output", "best.onnx")
    session = open_session(folder / "best.onnx")
    images = np.full((2, 3, scene.size, scene.size), 114 / 255, np.float32)
    images[1, :, 12:-12] = cv2.dnn.blobFromImage(photo, 1 / 255, swapRB=True)
    rows = infer(session, images)
    counts = [int((image[:, 4] > 0).sum()) for image in rows]
    alone = [int((infer(session, image[None])[0, :, 4] > 0).sum()) for image in images]
    is_whole = rows.shape == (2, 500, 6) and counts == alone and not rows[1, counts[1] :].any()
    yield f"{name} --dynamic --nms: {counts} detections in a grey image and the photo", is_whole and counts[1] > 0

    if with_ultralytics and scene.is_ultralytics:
        yolotrain("export", "--output", "best.safetensors")
        python(sample("ultralytics.nn.tasks"))
        yield agree(f"Ultralytics on the safetensors of {name}", predict("best.pt", f", imgsz={scene.size}"), plain)


def scenes(shared: Path | None) -> list[Scene]:
    if not shared:
        released = ROOT / "tests/fixtures/released"
        return [Scene(released / "run/weights/best.mpk", released / "images/0.png", 96)]
    weights, photo = shared / "weights", shared / "datasets/coco128/images/train2017/000000000113.jpg"
    blood = min((shared / "datasets/bccd/images/val").iterdir())
    return [
        Scene(weights / "yolov5n.pt", photo, 256),
        Scene(weights / "yolov8n.pt", photo, 256, is_ultralytics=True),
        Scene(weights / "yolo26l-narrow.pt", blood, 160, is_ultralytics=True, has_two_heads=True),
    ]


def main() -> int:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("binary", type=Path)
    parser.add_argument("shared", type=Path, nargs="?", help="holds weights/ and reference/")
    parser.add_argument("--ultralytics", action="store_true", help="also load the files with that package")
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

        checks = [check(export, reference) for check in (check_onnx, check_safetensors)]
        checks += [check_scene(args.binary.resolve(), Path(folder), it, args.ultralytics) for it in scenes(args.shared)]
        for check in checks:
            for what, passed in check:
                print("PASS" if passed else "FAIL", what, flush=True)
                failures += not passed
    return 1 if failures else 0


if __name__ == "__main__":
    sys.exit(main())
