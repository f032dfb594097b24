"""Checks `yolotrain val` against pycocotools (`pip install pycocotools`).

    python scripts/check_coco_figures.py target/release/yolotrain yolov5n.pt path/to/coco128

It writes COCO128's labels as a COCO file with awkward ids, crowd regions and areas
smaller than the boxes, validates on it, and has pycocotools score the predictions.
"""

import argparse
import json
import random
import shutil
import subprocess
import sys
import tempfile
from pathlib import Path
from typing import Any

from pycocotools.coco import COCO
from pycocotools.cocoeval import COCOeval

TOLERANCE = 0.001


def jpeg_size(path: Path) -> tuple[int, int]:
    """Width and height, from the frame header."""
    data, at = path.read_bytes(), 2
    while data[at + 1] not in (0xC0, 0xC1, 0xC2):
        at += 2 + int.from_bytes(data[at + 2 : at + 4], "big")
    height, width = (int.from_bytes(data[at + i : at + i + 2], "big") for i in (5, 7))
    return width, height


def annotate(photos: list[Path], labels: Path) -> dict[str, Any]:
    rng = random.Random(0)
    images: list[dict[str, Any]] = []
    annotations: list[dict[str, Any]] = []
    for photo, image_id in zip(photos, rng.sample(range(10**6), len(photos))):
        width, height = jpeg_size(photo)
        image = {"file_name": photo.name, "width": width, "height": height}
        images.append({"id": image_id, **image})
        file = labels / f"{photo.stem}.txt"
        for row in file.read_text().splitlines() if file.exists() else []:
            category, x, y, w, h = map(float, row.split())
            bbox = [(x - w / 2) * width, (y - h / 2) * height, w * width, h * height]
            annotations.append(
                {
                    "id": len(annotations),
                    "image_id": image_id,
                    "category_id": 5 + 3 * int(category),
                    "bbox": bbox,
                    "area": bbox[2] * bbox[3] * rng.uniform(0.4, 1.0),
                    "iscrowd": int(rng.random() < 0.1),
                }
            )
    categories = [{"id": 5 + 3 * i, "name": f"class{i}"} for i in range(80)]
    return {"images": images, "annotations": annotations, "categories": categories}


def main() -> int:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("binary", type=Path)
    parser.add_argument("weights", type=Path)
    parser.add_argument("coco128", type=Path)
    parser.add_argument("--imgsz", default="640")
    args = parser.parse_args()

    with tempfile.TemporaryDirectory() as name:
        folder = Path(name)
        shutil.copytree(args.coco128 / "images/train2017", folder / "images")
        photos = sorted((folder / "images").glob("*.jpg"))
        annotations = annotate(photos, args.coco128 / "labels/train2017")
        (folder / "val.json").write_text(json.dumps({"info": {}, **annotations}))
        (folder / "data.yaml").write_text("train: val.json\nval: val.json\n")
        command = [args.binary.resolve(), "val", "--weights", args.weights, "--imgsz", args.imgsz]
        command += ["--data", folder / "data.yaml", "--project", folder]
        subprocess.run([*command, "--save-json", "--noplots"], check=True)

        ours = json.loads((folder / "exp/metrics.json").read_text())["coco"]
        truth = COCO(str(folder / "val.json"))
        found = truth.loadRes(str(folder / f"exp/{args.weights.stem}_predictions.json"))
        evaluation = COCOeval(truth, found, "bbox")
        evaluation.evaluate()
        evaluation.accumulate()
        evaluation.summarize()

    pairs = zip(ours.values(), evaluation.stats, strict=True)
    error = max(abs(a - b) for a, b in pairs)
    passed = error <= TOLERANCE and ours["ap"] > 0
    print(f"{'PASS' if passed else 'FAIL'}: the largest difference is {error:.1e}")
    return 0 if passed else 1


if __name__ == "__main__":
    sys.exit(main())
