"""What YOLOv7 adds to torch_yolov5.py: its layers, under the names of its own state dict, and SimOTA."""

# mypy: allow-subclassing-any

import math
from collections.abc import Sequence
from typing import Any

import torch
import torch_yolov5
from torch import Tensor, nn
from torch.nn import functional
from torch_yolov5 import Conv, Detect, Hyp, Matches, assign_all


class MP(nn.Module):
    def __init__(self) -> None:
        super().__init__()
        self.m = nn.MaxPool2d(2, 2)

    def forward(self, x: Tensor) -> Tensor:
        y: Tensor = self.m(x)
        return y


class SPPCSPC(nn.Module):
    def __init__(self, inputs: int, width: int) -> None:
        super().__init__()
        self.cv1, self.cv2 = Conv(inputs, width), Conv(inputs, width)
        self.cv3, self.cv4 = Conv(width, width, 3), Conv(width, width)
        self.m = nn.ModuleList(nn.MaxPool2d(window, 1, window // 2) for window in (5, 9, 13))
        self.cv5, self.cv6, self.cv7 = Conv(4 * width, width), Conv(width, width, 3), Conv(2 * width, width)

    def forward(self, x: Tensor) -> Tensor:
        deep = self.cv4(self.cv3(self.cv1(x)))
        pyramid = torch.cat([deep, *(pool(deep) for pool in self.m)], 1)
        y: Tensor = self.cv7(torch.cat([self.cv6(self.cv5(pyramid)), self.cv2(x)], 1))
        return y


class RepConv(nn.Module):
    """At stride 1."""

    def __init__(self, inputs: int, outputs: int) -> None:
        super().__init__()
        dense, point = Conv(inputs, outputs, 3), Conv(inputs, outputs)
        self.rbr_dense, self.rbr_1x1 = nn.Sequential(dense.conv, dense.bn), nn.Sequential(point.conv, point.bn)
        self.rbr_identity = nn.BatchNorm2d(inputs, eps=1e-3, momentum=0.03) if inputs == outputs else None
        self.act = nn.SiLU()

    def forward(self, x: Tensor) -> Tensor:
        branches = (self.rbr_dense, self.rbr_1x1, self.rbr_identity)
        y: Tensor = self.act(sum(branch(x) for branch in branches if branch is not None))
        return y


class ImplicitA(nn.Module):
    def __init__(self, channels: int) -> None:
        super().__init__()
        self.implicit = nn.Parameter(torch.zeros(1, channels, 1, 1))

    def forward(self, x: Tensor) -> Tensor:
        return x + self.implicit


class ImplicitM(nn.Module):
    def __init__(self, channels: int) -> None:
        super().__init__()
        self.implicit = nn.Parameter(torch.ones(1, channels, 1, 1))

    def forward(self, x: Tensor) -> Tensor:
        return x * self.implicit


class IDetect(Detect):
    def __init__(self, channels: list[int], strides: list[int], classes: int, pixels: list[list[float]]) -> None:
        super().__init__(channels, strides, classes, pixels)
        self.register_buffer("anchor_grid", torch.tensor(pixels).float().view(len(strides), 1, -1, 1, 1, 2))
        self.ia = nn.ModuleList(ImplicitA(count) for count in channels)
        self.im = nn.ModuleList(ImplicitM(self.anchors.shape[1] * (5 + classes)) for _ in channels)

    def forward(self, *features: Tensor) -> list[Tensor]:
        stages = zip(self.ia, self.m, self.im, features, strict=True)
        outputs = (scale(head(shift(x))) for shift, head, scale, x in stages)
        return [y.unflatten(1, (self.anchors.shape[1], -1)).movedim(2, -1) for y in outputs]


class Model(torch_yolov5.Model):
    def layer(
        self, kind: str, repeats: int, arguments: list[Any], inputs: list[tuple[int, int]]
    ) -> tuple[nn.Module, tuple[int, int]]:
        channels, strides = [shape[0] for shape in inputs], [shape[1] for shape in inputs]
        if kind == "MP":
            return MP(), (channels[0], 2 * strides[0])
        if kind == "IDetect":
            return IDetect(channels, strides, self.yaml["nc"], self.yaml["anchors"]), (0, 0)
        if kind in ("SPPCSPC", "RepConv"):
            width = math.ceil(arguments[0] * self.yaml["width_multiple"] / 8) * 8
            return (SPPCSPC if kind == "SPPCSPC" else RepConv)(channels[0], width), (width, strides[0])
        if kind == "Conv" and arguments[3:] == ["None", 1, "nn.LeakyReLU(0.1)"]:
            conv, shape = super().layer(kind, repeats, arguments[:3], inputs)
            conv.act = nn.LeakyReLU(0.1)
            return conv, shape
        return super().layer(kind, repeats, arguments, inputs)


def overlaps(labels: Tensor, boxes: Tensor) -> Tensor:
    """The IoU of each label with each box, both given as rows of centre and size."""
    both = torch.stack(torch.broadcast_tensors(labels[:, None], boxes[None]))
    centres, sizes = both[..., :2], both[..., 2:]
    shared = ((centres + sizes / 2).amin(0) - (centres - sizes / 2).amax(0)).clamp(min=0).prod(-1)
    result: Tensor = shared / (sizes.prod(-1).sum(0) - shared)
    return result


def choose(labels: Tensor, boxes: Tensor, logits: Tensor) -> tuple[Tensor, Tensor]:
    """For one image: how many candidates each label picks, and the label that each candidate goes to, or -1."""
    iou = overlaps(labels[:, 2:], boxes)
    counts = iou.topk(min(10, len(boxes))).values.sum(1).long().clamp(min=1)
    scores = (logits[:, 5:].sigmoid() * logits[:, 4:5].sigmoid()).sqrt()
    is_right = functional.one_hot(labels[:, 1].long(), scores.shape[1]).bool()
    cost = -torch.where(is_right[:, None], scores, 1 - scores).log().sum(2) - 3 * (iou + 1e-8).log()
    # Rounded, so that copies of a candidate tie. Of equals, the earlier candidate and the earlier label win.
    cost = cost.float()
    picked = cost.argsort(dim=1, stable=True).argsort(dim=1) < counts[:, None]
    owners = torch.where(picked.sum(0) > 1, cost.argmin(0), picked.int().argmax(0))
    return counts, torch.where(picked.any(0), owners, -1)


def simota(levels: Sequence[Tensor], anchors: Tensor, targets: Tensor, hyp: Hyp) -> dict[str, Tensor]:
    """Each label's `k`, and as `match.LEVEL` rows of image, anchor, y, x and the row of `targets`."""
    places, logits, boxes = [], [], []
    for index, (found, _) in enumerate(assign_all(levels, anchors, targets, hyp)):
        image, anchor, y, x, _ = found.T
        rows = levels[index].detach()[image, anchor, y, x].double()
        doubled = 2 * rows[:, :4].sigmoid()
        centres, sizes = doubled[:, :2] - 0.5 + torch.stack([x, y], 1), doubled[:, 2:].square() * anchors[index, anchor]
        places.append(functional.pad(found[:, :4], (1, 0), value=index))
        logits.append(rows)
        # Normalised like the labels, which changes no IoU.
        boxes.append(torch.cat([centres, sizes], 1) / extent(levels[index]))
    place = torch.cat(places)
    counts, owners = torch.zeros(len(targets), dtype=torch.long), torch.full((len(place),), -1)
    for image in place[:, 1].unique():
        own, here = (targets[:, 0] == image).nonzero()[:, 0], place[:, 1] == image
        counts[own], chosen = choose(targets[own].double(), torch.cat(boxes)[here], torch.cat(logits)[here])
        owners[here] = torch.where(chosen < 0, -1, own[chosen])
    table = torch.cat([place, owners[:, None]], 1)[owners >= 0]
    table = table[table[:, 1].argsort(stable=True)]
    return {"k": counts, **{f"match.{index}": table[table[:, 0] == index, 1:] for index in range(len(levels))}}


def extent(logits: Tensor) -> Tensor:
    """What takes a normalised centre and size to the cells of this level."""
    return torch.tensor([logits.shape[3], logits.shape[2]] * 2)


def assign_simota(levels: Sequence[Tensor], anchors: Tensor, targets: Tensor, hyp: Hyp) -> Matches:
    chosen, matches = simota(levels, anchors, targets, hyp), []
    for index, logits in enumerate(levels):
        rows = chosen[f"match.{index}"]
        labels, corners = targets[rows[:, 4]], functional.pad(rows[:, [3, 2]], (0, 2))
        matches.append((torch.cat([rows[:, :4], labels[:, 1:2].long()], 1), labels[:, 2:] * extent(logits) - corners))
    return matches
