"""Computes the reference values in tests/fixtures/ultralytics by running the `ultralytics` package on the CPU.

    pip install ultralytics==8.4.190 safetensors
    YOLO_OFFLINE=1 python scripts/make_ultralytics_reference.py

The graphs are the YAML files in that folder, and the weights are seeded random numbers. The batch is the one in
tests/fixtures/yolov5. The package gives the network and its loss. MuSGD is written out here, since the package rounds
its Newton-Schulz iteration to bfloat16.
"""

import copy
import json
import sys
from typing import Any

import torch
import ultralytics
import yaml
from make_reference import ROOT, Json, Tensors, largest, norm, relative
from safetensors.torch import load_file, save_file
from torch import Tensor, nn
from ultralytics.cfg import get_cfg
from ultralytics.nn.tasks import DetectionModel

FOLDER = ROOT / "tests/fixtures/ultralytics"
# For each graph, one for which no assignment is near a tie.
SEEDS = {"yolov8": 0, "yolo26": 0}
RATES = {"adamw": 1e-4, "musgd": 1e-4}
MOMENTUM, DECAY, CLIP, STEPS = 0.9, 5e-4, 10.0, 4
# How many copies of the model, each with its weights moved at random, measure the noise.
DRAWS = 6
# A tenth of the tolerances in tests/parity/ultralytics.rs.
MOST_NOISE = {"loss": 2e-5, "gradient": 5e-5, "total": 3e-4, "moved": 3e-3}

IMAGES = load_file(ROOT / "tests/fixtures/yolov5/forward.safetensors")["images"] / 255
TARGETS = load_file(ROOT / "tests/fixtures/yolov5/step.safetensors")["targets"]

Model = Any


def seeded_model(name: str) -> Model:
    torch.manual_seed(SEEDS[name])
    model = DetectionModel(yaml.safe_load((FOLDER / f"{name}.yaml").read_text()), verbose=False)
    # Every value differs from its neighbour's, and the two heads from each other, so that a mix-up shows.
    for module in model.modules():
        if isinstance(module, nn.BatchNorm2d):
            module.weight.data.uniform_(0.5, 1.0)
            module.bias.data.uniform_(-0.3, 0.5)
        if isinstance(module, nn.Conv2d) and module.bias is not None:
            module.bias.data = module.bias.data.clamp(min=-2) + 0.3 * torch.randn_like(module.bias)
    # Running statistics near the batch's keep the signal from dying out in inference.
    with torch.no_grad():
        for _ in range(150):
            model.train()(IMAGES)
    # It is saved in f16, as a trained model is.
    return model.half().float()


def for_training(model: Model, moved_by: float) -> Model:
    model = copy.deepcopy(model).train()
    model.args = get_cfg()
    for parameter in trained(model).values():
        parameter.data *= 1 + moved_by * torch.randn_like(parameter)
    return model


def trained(model: Model) -> Tensors:
    return {name: value for name, value in model.named_parameters() if value.requires_grad}


def infer(model: Model) -> Tensors:
    with torch.no_grad():
        decoded, raw = model.eval()(IMAGES)
    heads = {"": raw["one2many"], "one2one.": raw["one2one"]} if "one2one" in raw else {"": raw}
    logits = {f"{head}raw.{part}": raw[part] for head, raw in heads.items() for part in ("boxes", "scores")}
    return {"decoded": decoded, "targets": TARGETS, **logits}


def backward(model: Model) -> tuple[float, Json]:
    """The total that is trained on, and the terms that are logged. With two heads those are the one-to-one head's."""
    model.zero_grad()
    batch = {"img": IMAGES, "batch_idx": TARGETS[:, 0], "cls": TARGETS[:, 1:2], "bboxes": TARGETS[:, 2:]}
    terms, logged = model.loss(batch)
    terms.sum().backward()
    return terms.sum().item(), {name.removesuffix("_loss"): value.item() for name, value in logged.items()}


def orthogonalised(direction: Tensor) -> Tensor:
    x = direction.flatten(1) / (norm(direction) + 1e-7)
    for _ in range(5):
        gram = x @ x.T
        x = 3.4445 * x + (-4.775 * gram + 2.0315 * gram @ gram) @ x
    return x.view_as(direction)


def trajectory(model: Model, optimizer: str, watched: list[str]) -> Json:
    """Steps on the batch, which change `model`: the total before each, and how far the `watched` have moved."""
    values, is_muon = trained(model), optimizer == "musgd"
    start = {name: value.detach().clone() for name, value in values.items()}
    class_towers = tuple(f"model.{len(model.model) - 1}.{towers}." for towers in ("cv3", "one2one_cv3"))
    groups: list[Json] = [
        {
            "params": [value],
            "lr": RATES[optimizer] * (3 if is_muon and name.startswith(class_towers) else 1),
            "weight_decay": DECAY if value.ndim == 4 else 0.0,
        }
        for name, value in values.items()
    ]
    sgd = torch.optim.SGD(groups, momentum=MOMENTUM, nesterov=True) if is_muon else None
    rule = sgd or torch.optim.AdamW(groups, betas=(MOMENTUM, 0.999))
    totals = []
    for _ in range(STEPS):
        totals.append(backward(model)[0])
        nn.utils.clip_grad_norm_(values.values(), CLIP)
        for group in groups:
            [value] = group["params"]
            if is_muon and value.ndim == 4:
                group["average"] = MOMENTUM * group.get("average", 0) + (1 - MOMENTUM) * value.grad
                direction = MOMENTUM * group["average"] + (1 - MOMENTUM) * value.grad
                value.data -= 0.2 * group["lr"] * orthogonalised(direction)
        rule.step()
    moved = {name: norm(values[name].detach() - start[name]) for name in watched}
    return {"lr": RATES[optimizer], "total": totals, "moved": moved}


def record(start: Model, moved_by: float = 0) -> tuple[Json, Tensors]:
    model = for_training(start, moved_by)
    terms = backward(model)[1]
    gradients = {name: value.grad for name, value in trained(model).items() if value.grad is not None}
    norms = {name: norm(value) for name, value in gradients.items()}
    # A bias that a later BatchNorm cancels, or a box tower without positives.
    zeros = [name for name, value in norms.items() if value < 1e-5]
    logged = "one2one.loss" if any("one2one" in name for name in norms) else "loss"
    ends = ("model.0.conv.weight", "qkv.conv.weight", "pe.conv.weight", "cv2.0.2.weight", "cv3.0.2.weight")
    watched = [name for name in norms if name.endswith(ends) and name not in zeros]
    runs = {optimizer: trajectory(for_training(start, moved_by), optimizer, watched) for optimizer in RATES}
    tensors = {f"grad.{name}": gradients[name] for name in watched}
    tensors |= {f"after_forward.{name}": value for name, value in model.named_buffers() if ".6.cv2.bn.running" in name}
    return {"train": {logged: terms, "grad_norms": norms, "zero_gradients": zeros}, "trajectories": runs}, tensors


def errors(found: Json, expected: Json) -> dict[str, float]:
    ours, theirs = found["train"], expected["train"]
    norms = {name: value for name, value in theirs["grad_norms"].items() if name not in theirs["zero_gradients"]}
    runs = [(found["trajectories"][name], run) for name, run in expected["trajectories"].items()]
    return {
        "loss": relative(ours, {key: value for key, value in theirs.items() if key.endswith("loss")}),
        "gradient": relative(ours["grad_norms"], norms),
        **{key: largest([relative(own[key], run[key]) for own, run in runs]) for key in ("total", "moved")},
    }


def write(name: str) -> None:
    model, stem = seeded_model(name), FOLDER / name
    facts, tensors = record(model)
    draws = [errors(record(model, moved_by=1e-7)[0], facts) for _ in range(DRAWS)]
    noise = {key: largest([each[key] for each in draws]) for key in MOST_NOISE}
    print(name, noise)
    if not all(noise[key] < most for key, most in MOST_NOISE.items()):
        sys.exit(f"The values of {name} fork on rounding alone; choose another of SEEDS, or lower RATES.")
    tensors |= infer(copy.deepcopy(model))
    save_file({key: value.contiguous() for key, value in tensors.items()}, stem.with_suffix(".safetensors"))
    facts |= {"noise": noise, "torch": torch.__version__, "ultralytics": ultralytics.__version__}
    lines = (f"{json.dumps(key)}: {json.dumps(value)}" for key, value in facts.items())
    stem.with_suffix(".json").write_text("{\n" + ",\n".join(lines) + "\n}\n")
    torch.save({"model": model.half()}, stem.with_suffix(".pt"))


if __name__ == "__main__":
    torch.set_num_threads(1)
    for graph in SEEDS:
        write(graph)
