"""Checks `yolotrain detect` on video with the real ffmpeg and ffprobe on the PATH.

    python scripts/check_video.py target/release/yolotrain
    python scripts/check_video.py target/release/yolotrain yolov5n.pt zebra.jpg zebra --imgsz 192

The optional arguments are a model, a photo and the class that the model is surest of in it. Without them it takes a
model and a picture from tests/fixtures.
"""

import argparse
import json
import subprocess
import sys
import tempfile
from pathlib import Path
from typing import Any

FIXTURES = Path(__file__).resolve().parent.parent / "tests/fixtures/released"


def ffmpeg(*arguments: str | Path) -> None:
    subprocess.run(["ffmpeg", "-nostdin", "-v", "error", *arguments], check=True)


def mark_as_turned(video: Path, output: Path) -> None:
    """ffmpeg 6 replaced the `rotate` tag with an option."""
    options = subprocess.check_output(["ffmpeg", "-v", "error", "-h", "full"])
    if b"-display_rotation" in options:
        ffmpeg("-display_rotation", "90", "-i", video, "-c", "copy", output)
    else:
        ffmpeg("-i", video, "-c", "copy", "-metadata:s:v", "rotate=90", output)


def probe(video: Path) -> tuple[Any, ...]:
    fields = ["width", "height", "r_frame_rate", "nb_frames"]
    command = ["ffprobe", "-v", "error", "-of", "json", "-show_streams", str(video)]
    stream = json.loads(subprocess.check_output(command))["streams"][0]
    return tuple(stream[field] for field in fields)


def main() -> int:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("binary", type=Path)
    parser.add_argument("weights", type=Path, nargs="?", default=FIXTURES / "run/weights/best.mpk")
    parser.add_argument("photo", type=Path, nargs="?", default=FIXTURES / "images/0.png")
    parser.add_argument("name", nargs="?", default="square")
    parser.add_argument("--imgsz", default="128")
    args = parser.parse_args()

    with tempfile.TemporaryDirectory() as name:
        folder = Path(name)
        # Odd sides, a fractional rate, and a name that a shell or ffmpeg would misread.
        plain = folder / "-i $(x) é%03d.mkv"
        still = ["-loop", "1", "-framerate", "30000/1001", "-i", args.photo]
        still += ["-frames:v", "6"]
        ffmpeg(*still, "-s", "321x213", "-c:v", "ffv1", plain)
        # Stored on its side, as phones do.
        sideways, turned = folder / "sideways.mp4", folder / "turned.mp4"
        ffmpeg(*still, "-vf", "scale=320:212,transpose=clock", sideways)
        mark_as_turned(sideways, turned)
        broken = folder / "broken.mp4"
        broken.write_text("not a video")
        sound = folder / "sound.mp4"
        ffmpeg("-f", "lavfi", "-i", "sine=d=0.1", sound)

        command = [args.binary.resolve(), "detect", "--weights", args.weights, "--imgsz", args.imgsz, "--device", "cpu"]
        command += ["--project", folder, "--json", "--vid-stride", "2"]
        command += ["--source", plain, broken, turned, sound]
        found = json.loads(subprocess.check_output(command))
        frames = found["images"]
        checks = {
            "frames taken": ([frame["frame"] for frame in frames], [1, 3, 5] * 2),
            "class found": ({f["detections"][0]["name"] for f in frames}, {args.name}),
            "broken file skipped": (["broken" in s for s in found["skipped"]], [True, False]),
            "sound alone explained": ("no video stream" in found["skipped"][-1], True),
            "odd-sized output": (
                probe(folder / "exp" / f"{plain.stem}.mp4"),
                (322, 214, "15000/1001", "3"),
            ),
            "upright output": (probe(folder / "exp/turned.mp4")[:2], (320, 212)),
        }
    for claim, (got, wanted) in checks.items():
        print(f"PASS {claim}" if got == wanted else f"FAIL {claim}: {got}")
    return 0 if all(got == wanted for got, wanted in checks.values()) else 1


if __name__ == "__main__":
    sys.exit(main())
