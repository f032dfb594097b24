"""Computes the reference values in tests/fixtures/yolov7 with PyTorch on the CPU.

    pip install torch numpy pyyaml safetensors
    python scripts/make_yolov7_reference.py

With `--check`, it writes nothing. It puts recorded logits through its loss, and compares the matches, losses and
gradients with those that were recorded with them:

    python scripts/make_yolov7_reference.py --check ../shared/reference
"""

import argparse
import json
import sys
from collections.abc import Iterator
from dataclasses import replace
from pathlib import Path

import torch
import yaml
from make_reference import ROOT, Case, Json, Tensors, infer, neighbours, norm, one_pass, pass_errors, relative
from safetensors.torch import load_file, save_file
from torch import Tensor, nn
from torch.nn import functional
from torch_yolov5 import Hyp, assign_all, losses
from torch_yolov7 import ImplicitA, ImplicitM, Model, assign_simota, simota

STEM = ROOT / "tests/fixtures/yolov7/narrow"
# One that keeps clear of near ties.
SEED = 7
# As the loss applies them, and raised until the three terms are of one size.
GAINS = {"box": 0.05, "obj": 0.5, "cls": 0.06}
# Those of tests/parity/yolov7.rs, for f32.
TOLERANCES = {"logits": 5e-4, "decoded": 0.07, "loss": 1.2e-5, "gradient": 1e-3, "statistics": 1e-3}
# The least distance from a kink, where rounding could send a gradient another way.
CLEARANCE = 1e-4
TERMS = ("box", "obj", "cls")


def hyp_of(gains: Json, classes: int, imgsz: int) -> Hyp:
    return Hyp(gains["box"], gains["obj"] * (640 / imgsz) ** 2, gains["cls"] * 80 / classes)


def seeded_case(seed: int) -> Case:
    """On the batch of tests/fixtures/yolov5."""
    torch.manual_seed(seed)
    model = Model(STEM.with_suffix(".yaml"))
    # Every value differs from its neighbour's, so that a mixed-up channel shows.
    for module in model.modules():
        if isinstance(module, nn.BatchNorm2d):
            module.weight.data.uniform_(0.5, 1.0)
            module.bias.data.uniform_(-0.3, 0.5)
        if isinstance(module, ImplicitA | ImplicitM):
            module.implicit.data += 0.2 * torch.randn_like(module.implicit)
    for head in model.head.m.modules():
        if isinstance(head, nn.Conv2d) and head.bias is not None:
            head.bias.data.view(3, -1)[:, 4:] -= torch.tensor([4.0, 1.0, 1.0, 1.0])
    forward, step = (load_file(ROOT / f"tests/fixtures/yolov5/{name}.safetensors") for name in ("forward", "step"))
    hyp = hyp_of(GAINS, model.yaml["nc"], forward["images"].shape[2])
    case = Case(model, forward["images"], step["targets"], hyp, match=assign_simota)
    # Running statistics near the batch's keep the signal from dying out in inference.
    with torch.no_grad():
        for _ in range(150):
            case.logits(training=True)
    # YOLOv7 saves in f16.
    model.half().float()
    return case


def matches(case: Case) -> Tensors:
    return simota(case.logits(training=True), case.model.head.anchors, case.targets, case.hyp)


def clearance(case: Case) -> float:
    """In training, the smallest input of a LeakyReLU or lead of a pool's winner. It changes `case`."""
    gaps: list[float] = []

    def measure(module: nn.Module, inputs: tuple[Tensor]) -> None:
        x = inputs[0].detach()
        if isinstance(module, nn.LeakyReLU):
            gaps.append(x.abs().min().item())
        if isinstance(module, nn.MaxPool2d):
            padded = functional.pad(x.flatten(0, 1)[:, None], [module.padding] * 4, value=-torch.inf)
            best = functional.unfold(padded, module.kernel_size, stride=module.stride).topk(2, 1).values
            gaps.append((best[:, 0] - best[:, 1]).min().item())

    for module in case.model.modules():
        module.register_forward_pre_hook(measure)
    case.logits(training=True)
    return min(gaps)


def write() -> None:
    case = seeded_case(SEED)
    gap, chosen = clearance(case.copy()), matches(case.copy())
    if not gap >= CLEARANCE:
        sys.exit(f"A value is {gap:.2g} from a kink; choose another SEED.")
    for moved in (matches(case.copy(moved_by=1e-4)) for _ in range(20)):
        if not all(moved[key].equal(chosen[key]) for key in chosen):
            sys.exit("SimOTA meets a near tie; choose another SEED.")
    forward, (facts, tensors) = infer(case), one_pass(case.copy())
    errors = [pass_errors(other, forward, facts, tensors) for other in neighbours(case)]
    if not all(3 * each[key] <= limit for each in errors for key, limit in TOLERANCES.items()):
        sys.exit("Rounding alone comes near the tolerances; choose another SEED.")
    facts |= {
        "loss_without_simota": one_pass(replace(case.copy(), match=assign_all))[0]["loss"],
        "settings": {"gains": GAINS, "torch": torch.__version__},
        "noise": {key: float(f"{max(each[key] for each in errors):.2g}") for key in TOLERANCES},
        "clearance": float(f"{gap:.2g}"),
    }
    kept = {key: value for key, value in (forward | tensors).items() if key.startswith(("raw", "grad", "after"))}
    kept |= {"targets": case.targets, "boxes": forward["decoded"][..., :4].contiguous()}
    torch.save({"model": case.model.half()}, STEM.with_suffix(".pt"))
    save_file(kept | {key: value.int() for key, value in chosen.items()}, STEM.with_suffix(".safetensors"))
    lines = (f"{json.dumps(key)}: {json.dumps(value)}" for key, value in facts.items())
    STEM.with_suffix(".json").write_text("{\n" + ",\n".join(lines) + "\n}\n")


def recorded_cases(folder: Path) -> Iterator[tuple[str, str, list[Tensor], Json]]:
    """Each one's name, the model file that has its anchors, its logits, and its settings and results."""
    for name in ("base", "x"):
        tensors = load_file(folder / f"yolov7/{name}.safetensors")
        facts = json.loads((folder / f"yolov7/{name}.json").read_text())
        facts |= facts["settings"] | {key: tensors[key].tolist() for key in ("targets", "k")}
        facts["matches"] = [tensors[f"match.{index}"].tolist() for index in range(3)]
        yield name, "yolov7", [tensors[f"train_raw.{index}"] for index in range(3)], facts
    tensors = load_file(folder / "forward.safetensors")
    for name, facts in json.loads((folder / "yolov7/simota.json").read_text()).items():
        # `losses` needs several classes.
        if isinstance(facts, dict) and facts.get("nc", 1) > 1:
            rows = 12 if name == "wide" else 16
            yield name, "yolov5n", [tensors[f"raw.{index}"][:, :, : rows >> index] for index in range(3)], facts


def check(folder: Path) -> bool:
    passed = []
    for name, model, logits, facts in recorded_cases(folder):
        pixels = yaml.safe_load((ROOT / f"configs/models/{model}.yaml").read_text())["anchors"]
        anchors = torch.tensor(pixels).view(3, 3, 2) / torch.tensor([8, 16, 32])[:, None, None]
        options = {key: facts[key] for key in ("label_smoothing", "fl_gamma", "cls_pw", "obj_pw") if key in facts}
        hyp, targets = replace(hyp_of(facts["gains"], facts["nc"], 640), **options), torch.tensor(facts["targets"])
        levels = [level.clone().requires_grad_() for level in logits]
        chosen = [value.tolist() for value in simota(levels, anchors, targets, hyp).values()]
        terms = losses(levels, anchors, targets, hyp, 640, assign_simota)
        torch.autograd.backward(terms.sum() * len(levels[0]))
        found = [*terms.tolist(), *(norm(level.grad) for level in levels)]
        error = relative(found, [*(facts["loss"][term] for term in TERMS), *facts["grad_norm_wrt_raw"]])
        same = chosen == [facts["k"], *facts["matches"]]
        passed.append(same and error <= TOLERANCES["loss"])
        verdict = "PASS" if passed[-1] else "FAIL"
        print(f"{verdict} {name}: {'the same' if same else 'other'} matches, losses and gradients off by {error:.2g}")
    return all(passed)


def main() -> int:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("--check", type=Path, metavar="FOLDER")
    args = parser.parse_args()
    torch.set_num_threads(1)
    if args.check:
        return 0 if check(args.check) else 1
    write()
    return 0


if __name__ == "__main__":
    sys.exit(main())
