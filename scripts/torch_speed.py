"""Times YOLOv5s in PyTorch, for the table in docs/performance.md.

    pip install torch pyyaml
    python scripts/torch_speed.py                    # forward and backward on a CUDA GPU, and inference on the CPU
    python scripts/torch_speed.py --only cpu --json

A step is the forward and backward pass on a batch that is already on the GPU, without an update. The mean square of
the logits stands in for the loss, which favours PyTorch: YOLOv5's loss waits for the GPU, and cannot be replayed.
Mixed precision is f16 with channels last, and f32 is without TF32. cuDNN searches for its fastest algorithms.
"""

import argparse
import json
import statistics
import sys
import time
from collections.abc import Callable, Iterator
from pathlib import Path

import torch
from torch import Tensor
from torch_yolov5 import Model

MODEL = Path(__file__).resolve().parent.parent / "configs/models/yolov5s.yaml"
PARTS = {
    "eager": "launches each operation from Python",
    "replay": "replays the eager step as a CUDA graph",
    "compiled": "is the step of torch.compile, on a GPU replayed as a CUDA graph; compiling takes minutes",
    "cpu": "is inference in f32 on all cores",
}
WARM_UP = 3

Work = Callable[[], object]


def median_ms(work: Work, device: str, repeats: int) -> float:
    times = []
    for _ in range(WARM_UP + repeats):
        start = time.perf_counter()
        work()
        if device == "cuda":
            torch.cuda.synchronize()
        times.append(1e3 * (time.perf_counter() - start))
    return statistics.median(times[WARM_UP:])


def training_step(model: Model, images: Tensor, mixed: bool, compiled: bool) -> Work:
    def loss(batch: Tensor) -> Tensor:
        # A CUDA graph cannot hold autocast's cache of converted weights.
        with torch.autocast(batch.device.type, torch.float16, enabled=mixed, cache_enabled=False):
            levels = model(batch)
        return torch.stack([level.float().square().mean() for level in levels]).sum()

    forward = torch.compile(loss) if compiled else loss

    def step() -> None:
        model.zero_grad(set_to_none=True)
        torch.autograd.backward(forward(images))

    return step


def recorded(step: Work) -> Work:
    """The step as a CUDA graph. Recording needs some steps before it, on a stream other than the default."""
    torch.cuda.synchronize()
    with torch.cuda.stream(torch.cuda.Stream()):
        for _ in range(WARM_UP):
            step()
    torch.cuda.synchronize()
    graph = torch.cuda.CUDAGraph()
    with torch.cuda.graph(graph):
        step()
    return lambda: graph.replay()


def measure(args: argparse.Namespace) -> Iterator[tuple[str, float]]:
    """Each measure's name, and its milliseconds for one batch."""
    batch = torch.rand(args.batch_size, 3, args.imgsz, args.imgsz)
    for precision in args.precision:
        for part in (part for part in args.only if part != "cpu"):
            mixed = precision == "mixed"
            layout = torch.channels_last if mixed else torch.contiguous_format
            model, images = Model(args.cfg).to(args.device), batch.to(args.device, memory_format=layout)
            for parameter in model.parameters():
                if parameter.dim() == 4:
                    parameter.data = parameter.data.to(memory_format=layout)
            step = training_step(model, images, mixed, compiled=part == "compiled")
            work = recorded(step) if part != "eager" and args.device == "cuda" else step
            yield f"{precision} {part}", median_ms(work, args.device, args.repeats)
    if "cpu" in args.only:
        model = Model(args.cfg).eval()
        with torch.inference_mode():
            yield "cpu inference", median_ms(lambda: model(batch), "cpu", min(args.repeats, 5))


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("--cfg", type=Path, default=MODEL)
    parser.add_argument("--batch-size", type=int, default=16)
    parser.add_argument("--imgsz", type=int, default=640)
    parser.add_argument("--repeats", type=int, default=30, help="steps whose median is taken")
    parser.add_argument("--device", choices=["cuda", "cpu"], default="cuda", help="where the step runs")
    parser.add_argument("--precision", nargs="+", choices=["mixed", "f32"], default=["mixed", "f32"])
    meanings = ". ".join(f"`{name}` {meaning}" for name, meaning in PARTS.items())
    parser.add_argument("--only", nargs="+", choices=list(PARTS), default=list(PARTS), help=meanings)
    parser.add_argument("--json", action="store_true", help="print the milliseconds by name, as JSON")
    args = parser.parse_args()
    if args.device == "cpu" and "replay" in args.only:
        parser.error("only a CUDA GPU can replay a step; choose from eager, compiled and cpu with --only")
    if args.device == "cuda" and args.only != ["cpu"] and not torch.cuda.is_available():
        parser.error("this PyTorch finds no CUDA GPU; use --only cpu, or --device cpu")
    torch.backends.cudnn.benchmark = True
    torch.backends.cudnn.allow_tf32 = False

    times, out = {}, sys.stderr if args.json else sys.stdout
    print(f"PyTorch {torch.__version__}: {args.cfg.stem}, batch {args.batch_size}, {args.imgsz} px", file=out)
    for name, ms in measure(args):
        times[name] = ms
        print(f"{name:<16}{ms:>10.2f} ms{1e3 * args.batch_size / ms:>10.1f} img/s", file=out, flush=True)
    if args.json:
        print(json.dumps(times))


if __name__ == "__main__":
    main()
