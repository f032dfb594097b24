"""Computes the reference values in tests/fixtures/yolov5 with PyTorch on the CPU.

    pip install torch numpy pyyaml safetensors
    python scripts/make_reference.py

With `--check`, it writes nothing. It puts YOLOv5n through the same code, and compares the results with those that were
recorded from YOLOv5 v7.0 itself:

    yolotrain export --weights ../shared/weights/yolov5n.pt --output yolov5n.safetensors
    python scripts/make_reference.py --check yolov5n.safetensors ../shared/reference
"""

import argparse
import copy
import json
import math
import statistics
import sys
from collections.abc import Iterator
from dataclasses import asdict, dataclass, fields, replace
from pathlib import Path
from typing import Any

import torch
from safetensors.torch import load_file, save_file
from torch import Tensor, nn
from torch_yolov5 import SPPF, Hyp, Matcher, Model, assign, assign_all, losses

ROOT = Path(__file__).resolve().parent.parent
FOLDER = ROOT / "tests/fixtures/yolov5"
# One for which no run forks, and f16 moves the gradients little.
SEED = 16
# The gains are raised until the three terms are of one size, so that none hides in the gradient of the others.
HYP = Hyp(obj=16.0, cls=2.0)
FOCAL = replace(HYP, obj_pw=1.3, cls_pw=0.7, anchor_t=3.0, fl_gamma=1.5, label_smoothing=0.1)
# How many copies of the model, each with its weights moved at random, measure the noise.
DRAWS = 8
# Keeps small gradients within the range of f16.
LOSS_SCALE = 1024

Json = dict[str, Any]
Tensors = dict[str, Tensor]


@dataclass(frozen=True)
class Case:
    model: Model
    # Bytes, as [image, channel, y, x].
    images: Tensor
    # Rows of image, class, and a normalised centre and size.
    targets: Tensor
    hyp: Hyp = HYP
    mixed: bool = False
    match: Matcher = assign_all

    def copy(self, dtype: torch.dtype = torch.float32, moved_by: float = 0) -> "Case":
        model = copy.deepcopy(self.model).to(dtype)
        if moved_by:
            for parameter in model.parameters():
                parameter.data *= 1 + moved_by * torch.randn_like(parameter)
        return replace(self, model=model)

    @property
    def dtype(self) -> torch.dtype:
        return self.model.head.anchors.dtype

    def logits(self, training: bool) -> list[Tensor]:
        with torch.autocast("cpu", torch.float16, enabled=self.mixed):
            levels = self.model.train(training)(self.images.to(self.dtype) / 255)
        return [level.to(self.dtype) for level in levels]

    def backward(self, levels: list[Tensor]) -> Json:
        """Sends the sum of the losses, times the number of images, backward, and returns them."""
        targets = self.targets.to(self.dtype)
        terms = losses(levels, self.model.head.anchors, targets, self.hyp, self.images.shape[2], self.match)
        total = terms.sum() * len(self.images)
        torch.autograd.backward(total * (LOSS_SCALE if self.mixed else 1))
        for parameter in self.model.parameters():
            if self.mixed and parameter.grad is not None:
                parameter.grad /= LOSS_SCALE
        return {**dict(zip(("box", "obj", "cls"), terms.tolist(), strict=True)), "total": total.item()}


@dataclass(frozen=True)
class Recipe:
    optimizer: str
    # For biases, convolution weights and BatchNorm weights.
    lr: list[float]
    momentum: float
    weight_decay: float
    clip_norm: float
    # One for each step.
    ema_decay: list[float]


CLIP = 0.72
# The EMA lags enough to be told from the model.
LAG = [round(0.9 * (1 - math.exp(-step / 3)), 4) for step in range(1, 7)]
RECIPES = {
    "sgd": Recipe("SGD", [0.008, 0.002, 0.004], 0.937, 0.05, CLIP, LAG),
    "adam": Recipe("Adam", [0.0004, 0.0001, 0.0002], 0.937, 0.05, CLIP, LAG),
    "adamw": Recipe("AdamW", [0.0004, 0.0001, 0.0002], 0.937, 2.0, CLIP, LAG),
}


def seeded_case() -> Case:
    torch.manual_seed(SEED)
    model = Model(FOLDER / "model.yaml")
    # Every value differs from its neighbour's, so that a mixed-up channel shows.
    for module in model.modules():
        if isinstance(module, nn.BatchNorm2d):
            module.weight.data.uniform_(0.5, 1.0)
            module.bias.data.uniform_(-0.3, 0.5)
        # f16 can change a pool's winner, which moves its whole gradient, so less of that goes through the pools.
        if isinstance(module, SPPF):
            module.cv2.conv.weight.data[:, module.cv1.conv.out_channels :] /= 6
    for head in model.head.m.modules():
        if isinstance(head, nn.Conv2d) and head.bias is not None:
            head.weight.data *= 2
            head.bias.data.view(3, -1)[:, 4:] -= torch.tensor([4.0, 1.0, 1.0, 1.0])
    # Not square, so that x cannot pass for y. Coloured blocks under noise vary on every level.
    blocks = torch.randint(192, (2, 3, 8, 10)).repeat_interleave(13, 2).repeat_interleave(13, 3)[..., :96, :128]
    images = (blocks + torch.randint(64, blocks.shape)).to(torch.uint8)
    drawn = torch.cat([torch.arange(14)[:, None] // 7, torch.randint(3, (14, 1)), torch.rand(14, 4)], 1)
    drawn[:, 4:] = 0.05 + 0.7 * drawn[:, 4:].square()
    # A centre on a cell's corner, one on the image's border, and two classes on the same cells.
    awkward = [[0, 0.5, 0.25, 0.2, 0.3], [1, 1.0, 0.02, 0.1, 0.1], [0, 0.3, 0.6, 0.3, 0.3], [2, 0.31, 0.61, 0.25, 0.4]]
    case = Case(model, images, torch.cat([drawn, torch.tensor([[1, *row] for row in awkward])]))
    # Running statistics near the batch's keep the signal from dying out in inference.
    with torch.no_grad():
        for _ in range(150):
            case.logits(training=True)
    return case


def infer(case: Case) -> Tensors:
    with torch.no_grad():
        levels = case.logits(training=False)
    raw = {f"raw.{index}": level.contiguous() for index, level in enumerate(levels)}
    return {"images": case.images, **raw, "decoded": case.model.head.decode(levels)}


def loss_alone(case: Case) -> Json:
    """The loss of the logits that inference gives."""
    levels = [level.detach().requires_grad_() for level in case.logits(training=False)]
    result = case.backward(levels)
    return {**result, "grad_norm_wrt_raw": [norm(level.grad) for level in levels]}


def one_pass(case: Case) -> tuple[Json, Tensors]:
    """A training pass, which changes `case`: its losses, and its matches, gradients and running statistics."""
    levels = case.logits(training=True)
    loss, tensors = case.backward(levels), {"targets": case.targets}
    for index, (level, anchors) in enumerate(zip(levels, case.model.head.anchors, strict=True)):
        places, boxes = assign(case.targets, anchors, level.shape[2], level.shape[3], case.hyp.anchor_t)
        tensors |= {f"assign.{index}.index": places.int(), f"assign.{index}.box": boxes}
    gradients = {name: value.grad for name, value in case.model.named_parameters() if value.grad is not None}
    tensors |= {f"grad.{name}": value for name, value in gradients.items()}
    tensors |= {f"after_forward.{name}": value for name, value in case.model.named_buffers() if "running" in name}
    return {"loss": loss, "grad_norms": {name: norm(value) for name, value in gradients.items()}}, tensors


def optimizer_of(model: Model, recipe: Recipe) -> torch.optim.Optimizer:
    groups: list[Json] = [{"params": [], "lr": lr, "weight_decay": 0.0} for lr in recipe.lr]
    groups[1]["weight_decay"] = recipe.weight_decay
    for name, parameter in model.named_parameters():
        groups[0 if name.endswith(".bias") else 2 if name.endswith(".bn.weight") else 1]["params"].append(parameter)
    if recipe.optimizer.startswith("SGD"):
        return torch.optim.SGD(groups, momentum=recipe.momentum, nesterov=True)
    kind = torch.optim.AdamW if recipe.optimizer == "AdamW" else torch.optim.Adam
    return kind(groups, betas=(recipe.momentum, 0.999))


def trajectory(case: Case, recipe: Recipe) -> Json:
    """Steps on one batch, which change `case`: the losses before each, and how far each tensor has moved in the end."""
    entries = case.model.state_dict().items()
    now = {name: value for name, value in entries if not name.endswith(("anchors", "num_batches_tracked"))}
    start, ema = copy.deepcopy(now), copy.deepcopy(now)
    optimizer, steps = optimizer_of(case.model, recipe), []
    for decay in recipe.ema_decay:
        loss = case.backward(case.logits(training=True))
        size = nn.utils.clip_grad_norm_(case.model.parameters(), recipe.clip_norm)
        steps.append({**loss, "grad_norm_before_clip": size.item()})
        optimizer.step()
        optimizer.zero_grad()
        ema = {name: decay * ema[name] + (1 - decay) * now[name] for name in now}
    moved = {
        name: {"model_minus_start_norm": norm(now[name] - value), "ema_minus_start_norm": norm(ema[name] - value)}
        for name, value in start.items()
    }
    return {"settings": asdict(recipe), "trajectory": steps, f"after_{len(steps)}_steps": moved}


def norm(values: Tensor | None) -> float:
    assert values is not None
    return float(values.double().square().sum().sqrt())


def largest(errors: list[float]) -> float:
    """Unlike `max`, this keeps a NaN."""
    return float(torch.tensor(errors, dtype=torch.float64).max())


def numbers(found: Any, expected: Any) -> Iterator[tuple[float, float]]:
    """Each number in `expected`, after its counterpart."""
    if isinstance(expected, dict | list):
        for key in expected if isinstance(expected, dict) else range(len(expected)):
            yield from numbers(found[key], expected[key])
    else:
        yield found, expected


def relative(found: Any, expected: Any) -> float:
    return largest([abs(ours / theirs - 1) for ours, theirs in numbers(found, expected)])


def pass_errors(case: Case, forward: Tensors, step: Json, tensors: Tensors) -> dict[str, float]:
    """How far `case` is from these results: absolutely in logits and decoded rows, relatively in the rest."""
    inferred, (own_step, own) = infer(case), one_pass(case)

    def gap(prefix: str) -> float:
        return largest([(inferred[key] - forward[key]).abs().max().item() for key in forward if key.startswith(prefix)])

    def distances(prefix: str) -> list[float]:
        return [norm(own[key] - tensors[key]) / norm(tensors[key]) for key in tensors if key.startswith(prefix)]

    return {
        "logits": gap("raw"),
        "decoded": gap("decoded"),
        "loss": relative(own_step["loss"], step["loss"]),
        "gradient": largest([*distances("grad."), relative(own_step["grad_norms"], step["grad_norms"])]),
        "median_gradient": statistics.median_high(distances("grad.")),
        "statistics": largest(distances("after_forward.")),
    }


def trajectory_errors(found: Json, expected: Json) -> dict[str, float]:
    after = f"after_{len(expected['trajectory'])}_steps"
    terms = [{key: step[key] for key in ("box", "obj", "cls", "total")} for step in expected["trajectory"]]
    return {"loss": relative(found["trajectory"], terms), "moved": relative(found[after], expected[after])}


def noise_and_tolerance(errors: list[dict[str, float]], margin: float) -> Json:
    noise = {key: largest([each[key] for each in errors]) for key in errors[0]}
    return {
        "noise": {key: float(f"{value:.2g}") for key, value in noise.items()},
        "tolerance": {key: float(f"{margin * value:.2g}") for key, value in noise.items()},
    }


def neighbours(case: Case) -> list[Case]:
    """Cases that differ from this one by as much as another order of the same sums would make them."""
    return [case.copy(torch.float64), *(case.copy(moved_by=1e-6) for _ in range(DRAWS))]


def write() -> None:
    case = seeded_case()
    forward, (step, tensors) = infer(case), one_pass(case.copy())
    halves = [replace(case.copy(moved_by=1e-4), mixed=True) for _ in range(4 * DRAWS)]
    for name, others, margin in (("f32", neighbours(case), 10), ("mixed", halves, 4)):
        step[name] = noise_and_tolerance([pass_errors(other, forward, step, tensors) for other in others], margin)
        print(name, step[name])
    step |= {"hyp": asdict(case.hyp), "loss_on_forward_raw": loss_alone(case), "torch": torch.__version__}
    step["start_norms"] = {name: norm(value) for name, value in case.model.state_dict().items()}
    focal = replace(case.copy(), hyp=FOCAL)
    step["focal"] = {"hyp": asdict(FOCAL), "loss_on_forward_raw": loss_alone(focal), **one_pass(focal)[0]}
    files = {"step": step}
    for name, recipe in RECIPES.items():
        run = trajectory(case.copy(), recipe)
        spread = noise_and_tolerance([trajectory_errors(trajectory(it, recipe), run) for it in neighbours(case)], 10)
        print(name, spread)
        # The gradient jumps where a pool changes its winner, or a box's edge crosses its label's.
        if not (spread["noise"]["loss"] < 1e-5 and spread["noise"]["moved"] < 2e-3):
            sys.exit(f"The {name} run forks on rounding alone; lower its rates, or choose another SEED.")
        if len({each["grad_norm_before_clip"] > recipe.clip_norm for each in run["trajectory"]}) < 2:
            sys.exit(f"The clip acts on all of the {name} run's steps or on none; move CLIP.")
        files[name] = run | spread
    torch.save({"model": case.model}, FOLDER / "weights.pt")
    save_file(forward, FOLDER / "forward.safetensors")
    save_file(tensors, FOLDER / "step.safetensors")
    for name, contents in files.items():
        lines = (f"{json.dumps(key)}: {json.dumps(value)}" for key, value in contents.items())
        (FOLDER / f"{name}.json").write_text("{\n" + ",\n".join(lines) + "\n}\n")


def check(weights: Path, folder: Path) -> bool:
    forward, tensors = (load_file(folder / f"{name}.safetensors") for name in ("forward", "step"))
    step, run = (json.loads((folder / f"{name}.json").read_text()) for name in ("step", "trajectory"))
    model = Model(ROOT / "configs/models/yolov5n.yaml")
    model.load_state_dict(load_file(weights))
    case = Case(model, forward["images"], tensors["targets"], Hyp())
    own = one_pass(case.copy())[1]
    recipe = Recipe(**{field.name: run["settings"][field.name] for field in fields(Recipe)})
    course = trajectory_errors(trajectory(case.copy(), recipe), run)
    # Ten times what separates YOLOv5's float32 from its float64.
    limits = {"logits": 1.1e-4, "decoded": 1.2e-3, "loss": 7e-6}
    limits |= dict.fromkeys(("gradient", "median_gradient", "statistics"), 1.6e-4)
    results = [
        *((key, 0.0 if own[key].equal(tensors[key]) else 1.0, 0.0) for key in tensors if key.startswith("assign")),
        *((key, error, limits[key]) for key, error in pass_errors(case.copy(), forward, step, tensors).items()),
        ("loss of the logits", relative(loss_alone(case), step["loss_on_forward_raw"]), limits["loss"]),
        *((f"ten steps, {key}", error, run["tolerance"][key]) for key, error in course.items()),
    ]
    for what, error, limit in results:
        print(f"{'PASS' if error <= limit else 'FAIL'} {what}: off by {error:.2g}, limit {limit:.2g}")
    return all(error <= limit for _, error, limit in results)


def main() -> int:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("--check", nargs=2, type=Path, metavar=("STATE_DICT", "FOLDER"))
    args = parser.parse_args()
    torch.set_num_threads(1)
    if args.check:
        return 0 if check(*args.check) else 1
    write()
    return 0


if __name__ == "__main__":
    sys.exit(main())
