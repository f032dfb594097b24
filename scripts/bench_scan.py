#!/usr/bin/env python3
"""Times `yolotrain check` on generated datasets, first and cached. Usage: bench_scan.py BINARY [IMAGES...]"""

import os
import subprocess
import sys
import tempfile
import time
from pathlib import Path

JPEG = (Path(__file__).parent.parent / "tests/fixtures/images/progressive.jpg").read_bytes()
ROWS = "".join(f"{row % 3} 0.{row + 2} 0.5 0.2 0.3\n" for row in range(7))


def write_dataset(folder: Path, images: int) -> None:
    """Seven boxes an image, as in COCO. Every twelfth image is for validation."""
    for kind in ("images", "labels"):
        for split in ("train", "val"):
            (folder / kind / split).mkdir(parents=True)
    for index in range(images):
        split = "train" if index % 12 else "val"
        comment = b"\xff\xfe\x00\x0a%08d" % index
        (folder / f"images/{split}/{index}.jpg").write_bytes(JPEG[:2] + comment + JPEG[2:])
        (folder / f"labels/{split}/{index}.txt").write_text(ROWS)
    (folder / "data.yaml").write_text("train: images/train\nval: images/val\nnames: [a, b, c]\n")
    # Files younger than two seconds are not cached.
    time.sleep(2.1)


def scan(binary: str, folder: Path) -> str:
    environment = {**os.environ, "YOLOTRAIN_CACHE_DIR": str(folder / "cache")}
    start = time.monotonic()
    child = subprocess.Popen([binary, "check", "--data", str(folder)], env=environment, stdout=subprocess.DEVNULL)
    _, status, usage = os.wait4(child.pid, 0)
    if status:
        sys.exit("check failed")
    seconds, cpu = time.monotonic() - start, usage.ru_utime + usage.ru_stime
    return f"{seconds:.2f} s, {cpu:.2f} s of CPU, {usage.ru_maxrss / 1024:.0f} MiB"


def main() -> None:
    if len(sys.argv) < 2:
        sys.exit(__doc__)
    for images in [int(count) for count in sys.argv[2:]] or [12_000, 120_000]:
        with tempfile.TemporaryDirectory() as name:
            write_dataset(Path(name), images)
            for run in ("first", "cached"):
                print(f"{images} images, {run}: {scan(sys.argv[1], Path(name))}", flush=True)


if __name__ == "__main__":
    main()
