"""Checks `yolotrain detect` on video and on an RTSP stream of its own, with the real ffmpeg and ffprobe on the PATH.

    python scripts/check_video.py target/release/yolotrain
    python scripts/check_video.py target/release/yolotrain yolov5n.pt zebra.jpg zebra --imgsz 192

The optional arguments are a model, a photo and the class that the model is surest of in it. Without them it takes a
model and a picture from tests/fixtures.
"""

import argparse
import json
import signal
import socket
import subprocess
import sys
import tempfile
import threading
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


def serve_rtsp(server: socket.socket, photo: Path) -> None:
    """Plays the photo to one client as H.264 at 30 frames a second, in real time, until the client leaves."""
    description = "v=0\r\no=- 0 0 IN IP4 127.0.0.1\r\ns=-\r\nt=0 0\r\nm=video 0 RTP/AVP 96\r\n"
    description += "a=rtpmap:96 H264/90000\r\na=fmtp:96 packetization-mode=1\r\na=control:video\r\n"
    client = server.accept()[0]
    requests, method = client.makefile(), ""
    while method != "PLAY":
        first, *headers = iter(lambda: requests.readline().strip(), "")
        method = first.split()[0]
        body = description if method == "DESCRIBE" else ""
        reply = ["RTSP/1.0 200 OK", *(line for line in headers if line.startswith(("CSeq", "Transport"))), "Session: 1"]
        client.sendall("\r\n".join([*reply, f"Content-Length: {len(body)}", "", body]).encode())
    with client, socket.socket(type=socket.SOCK_DGRAM) as packets:
        packets.bind(("127.0.0.1", 0))
        port = packets.getsockname()[1]
        command = ["ffmpeg", "-nostdin", "-v", "error", "-re", "-loop", "1", "-framerate", "30", "-i", str(photo)]
        command += ["-s", "320x212", "-pix_fmt", "yuv420p", "-c:v", "libx264", "-tune", "zerolatency", "-f", "rtp"]
        sender = subprocess.Popen([*command, f"rtp://127.0.0.1:{port}?rtcpport={port}"], stdout=subprocess.DEVNULL)
        try:
            while True:
                packet = packets.recv(65536)
                is_report = 200 <= packet[1] <= 204
                client.sendall(b"$" + bytes([is_report]) + len(packet).to_bytes(2, "big") + packet)
        except OSError:
            sender.kill()
            sender.wait()


def watch_stream(command: list[Any], photo: Path) -> tuple[int, Any]:
    """The exit code and the JSON of a `detect` that gets Ctrl-C after ten frames."""
    with socket.create_server(("127.0.0.1", 0)) as server:
        serving = threading.Thread(target=serve_rtsp, args=(server, photo), daemon=True)
        serving.start()
        address = f"rtsp://user:secret@127.0.0.1:{server.getsockname()[1]}/live"
        detect = subprocess.Popen([*command, "--source", address], stdout=subprocess.PIPE, text=True)
        assert detect.stdout
        start = "".join(detect.stdout.readline() for _ in range(11))
        detect.send_signal(signal.SIGINT)
        found = json.loads(start + detect.stdout.read())
        code = detect.wait()
        serving.join(5)
        return code, found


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
        found = json.loads(subprocess.check_output([*command, "--source", plain, broken, turned, sound]))
        code, live = watch_stream(command, args.photo)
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
            "stream ended by Ctrl-C": ((code, len(live["images"]) >= 10, live["skipped"]), (0, True, [])),
            "class found in the stream": ({f["detections"][0]["name"] for f in live["images"]}, {args.name}),
            "password left out": ("secret" in json.dumps(live), False),
            "stream recorded": (probe(folder / "exp2/stream.mp4")[:2], (320, 212)),
        }
    for claim, (got, wanted) in checks.items():
        print(f"PASS {claim}" if got == wanted else f"FAIL {claim}: {got}")
    return 0 if all(got == wanted for got, wanted in checks.values()) else 1


if __name__ == "__main__":
    sys.exit(main())
