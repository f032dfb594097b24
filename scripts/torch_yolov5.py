"""YOLOv5's network and loss in plain PyTorch, for make_reference.py, torch_speed.py and torch_yolov7.py.

It reads the model files in configs/models, and its state dict has the names of YOLOv5's own.
"""

# mypy: allow-subclassing-any

import math
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import torch
import yaml
from torch import Tensor, nn
from torch.nn import functional

EPSILON = 1e-7
# The weight of each level's objectness, for three levels.
BALANCE = (4.0, 1.0, 0.4)


class Conv(nn.Module):
    def __init__(self, inputs: int, outputs: int, kernel: int = 1, stride: int = 1, pad: int | None = None) -> None:
        super().__init__()
        self.conv = nn.Conv2d(inputs, outputs, kernel, stride, kernel // 2 if pad is None else pad, bias=False)
        self.bn = nn.BatchNorm2d(outputs, eps=1e-3, momentum=0.03)
        self.act = nn.SiLU(inplace=True)

    def forward(self, x: Tensor) -> Tensor:
        y: Tensor = self.act(self.bn(self.conv(x)))
        return y


class Bottleneck(nn.Module):
    def __init__(self, channels: int, shortcut: bool) -> None:
        super().__init__()
        self.cv1, self.cv2, self.shortcut = Conv(channels, channels), Conv(channels, channels, 3), shortcut

    def forward(self, x: Tensor) -> Tensor:
        y: Tensor = self.cv2(self.cv1(x))
        return x + y if self.shortcut else y


class C3(nn.Module):
    def __init__(self, inputs: int, outputs: int, repeats: int, shortcut: bool = True) -> None:
        super().__init__()
        half = outputs // 2
        self.cv1, self.cv2, self.cv3 = Conv(inputs, half), Conv(inputs, half), Conv(2 * half, outputs)
        self.m = nn.Sequential(*(Bottleneck(half, shortcut) for _ in range(repeats)))

    def forward(self, x: Tensor) -> Tensor:
        y: Tensor = self.cv3(torch.cat([self.m(self.cv1(x)), self.cv2(x)], 1))
        return y


class SPPF(nn.Module):
    def __init__(self, inputs: int, outputs: int, window: int) -> None:
        super().__init__()
        self.cv1, self.cv2 = Conv(inputs, inputs // 2), Conv(inputs // 2 * 4, outputs)
        self.m = nn.MaxPool2d(window, 1, window // 2)

    def forward(self, x: Tensor) -> Tensor:
        pyramid = [self.cv1(x)]
        for _ in range(3):
            pyramid.append(self.m(pyramid[-1]))
        y: Tensor = self.cv2(torch.cat(pyramid, 1))
        return y


class Concat(nn.Module):
    def forward(self, *parts: Tensor) -> Tensor:
        return torch.cat(parts, 1)


class Detect(nn.Module):
    # [level, anchor, 2], in cells.
    anchors: Tensor

    def __init__(self, channels: list[int], strides: list[int], classes: int, pixels: list[list[float]]) -> None:
        super().__init__()
        self.strides = strides
        self.register_buffer(
            "anchors", torch.tensor(pixels).view(len(strides), -1, 2) / torch.tensor(strides)[:, None, None]
        )
        self.m = nn.ModuleList(nn.Conv2d(count, self.anchors.shape[1] * (5 + classes), 1) for count in channels)

    def forward(self, *features: Tensor) -> list[Tensor]:
        """Each level's logits, as [image, anchor, y, x, 5 + classes]."""
        outputs = (head(x) for head, x in zip(self.m, features, strict=True))
        return [y.unflatten(1, (self.anchors.shape[1], -1)).movedim(2, -1) for y in outputs]

    def decode(self, levels: Sequence[Tensor]) -> Tensor:
        """Rows of centre and size in pixels, objectness and class scores, as [image, row, 5 + classes]."""
        rows = []
        for logits, anchors, stride in zip(levels, self.anchors, self.strides, strict=True):
            scores = logits.sigmoid()
            cells = torch.meshgrid(torch.arange(logits.shape[3]), torch.arange(logits.shape[2]), indexing="xy")
            centres = (2 * scores[..., :2] - 0.5 + torch.stack(cells, -1)) * stride
            sizes = (2 * scores[..., 2:4]).square() * anchors[:, None, None] * stride
            rows.append(torch.cat([centres, sizes, scores[..., 4:]], -1).flatten(1, 3))
        return torch.cat(rows, 1)


class Model(nn.Module):
    """Takes RGB from 0 to 1, and gives the logits of `Detect`."""

    def __init__(self, file: Path) -> None:
        super().__init__()
        self.yaml: dict[str, Any] = yaml.safe_load(file.read_text())
        self.names = [f"class{index}" for index in range(self.yaml["nc"])]
        self.model = nn.ModuleList()
        # What each layer reads, and its channels and stride. Layer -1 is the image.
        self.sources: list[list[int]] = []
        shapes = {-1: (3, 1)}
        for index, (given, repeats, kind, arguments) in enumerate(self.yaml["backbone"] + self.yaml["head"]):
            sources = [at if at >= 0 else index + at for at in (given if isinstance(given, list) else [given])]
            layer, shapes[index] = self.layer(kind, repeats, arguments, [shapes[at] for at in sources])
            self.sources.append(sources)
            self.model.append(layer)

    def layer(
        self, kind: str, repeats: int, arguments: list[Any], inputs: list[tuple[int, int]]
    ) -> tuple[nn.Module, tuple[int, int]]:
        """The layer of one row, and the channels and stride of its output."""
        channels, strides = [shape[0] for shape in inputs], [shape[1] for shape in inputs]
        if kind == "Concat":
            return Concat(), (sum(channels), strides[0])
        if kind == "nn.Upsample":
            return nn.Upsample(scale_factor=2), (channels[0], strides[0] // 2)
        if kind == "Detect":
            return Detect(channels, strides, self.yaml["nc"], self.yaml["anchors"]), (0, 0)
        width = math.ceil(arguments[0] * self.yaml["width_multiple"] / 8) * 8
        if kind == "Conv":
            conv = Conv(channels[0], width, *arguments[1:])
            return conv, (width, strides[0] * conv.conv.stride[0])
        if kind == "C3":
            depth = max(round(repeats * self.yaml["depth_multiple"]), 1)
            return C3(channels[0], width, depth, *arguments[1:]), (width, strides[0])
        if kind == "SPPF":
            return SPPF(channels[0], width, arguments[1]), (width, strides[0])
        raise ValueError(f"{kind} is not one of the layers of YOLOv5n to x")

    @property
    def head(self) -> Detect:
        last = self.model[-1]
        assert isinstance(last, Detect)
        return last

    def forward(self, images: Tensor) -> list[Tensor]:
        outputs: dict[int, Any] = {-1: images}
        for index, (layer, sources) in enumerate(zip(self.model, self.sources, strict=True)):
            outputs[index] = layer(*(outputs[at] for at in sources))
        levels: list[Tensor] = outputs[len(self.model) - 1]
        return levels


@dataclass(frozen=True)
class Hyp:
    """The loss's hyperparameters. The defaults are those of hyp.scratch-low."""

    box: float = 0.05
    obj: float = 1.0
    cls: float = 0.5
    obj_pw: float = 1.0
    cls_pw: float = 1.0
    anchor_t: float = 4.0
    fl_gamma: float = 0.0
    label_smoothing: float = 0.0


# For each level, what `assign` gives.
Matches = list[tuple[Tensor, Tensor]]
Matcher = Callable[[Sequence[Tensor], Tensor, Tensor, Hyp], Matches]


def assign(targets: Tensor, anchors: Tensor, height: int, width: int, anchor_t: float) -> tuple[Tensor, Tensor]:
    """One level's matches: rows of image, anchor, y, x and class, and their boxes in cells, from that cell's corner.

    `targets` has rows of image, class and a normalised centre and size.
    """
    grid = torch.tensor([width, height], dtype=targets.dtype)
    labels = [(int(row[0]), int(row[1]), row[2:4] * grid, row[4:] * grid) for row in targets]
    places, boxes = [], []
    for step in ((0, 0), (-1, 0), (0, -1), (1, 0), (0, 1)):
        axis = abs(step[1])
        for anchor, anchor_size in enumerate(anchors):
            for image, label, centre, size in labels:
                fits = torch.maximum(size / anchor_size, anchor_size / size).max() < anchor_t
                # A neighbour answers too if the centre lies in the half of its cell that is next to it.
                from_border = centre[axis] if sum(step) < 0 else grid[axis] - centre[axis]
                if fits and (step == (0, 0) or (from_border % 1 < 0.5 and from_border > 1)):
                    cell = (centre + 0.5 * torch.tensor(step)).trunc().clamp(min=0).minimum(grid - 1)
                    places.append([image, anchor, int(cell[1]), int(cell[0]), label])
                    boxes.append(torch.cat([centre - cell, size]))
    return torch.tensor(places), torch.stack(boxes)


def ciou(found: Tensor, wanted: Tensor) -> Tensor:
    """The complete IoU of pairs of boxes, given as rows of centre and size."""
    both = torch.stack([found, wanted])
    centres, sizes = both[..., :2], both[..., 2:]
    low, high = centres - sizes / 2, centres + sizes / 2
    overlap = (high.amin(0) - low.amax(0)).clamp(min=0).prod(1)
    iou = overlap / (sizes.prod(2).sum(0) - overlap + EPSILON)
    distance = (centres[0] - centres[1]).square().sum(1)
    diagonal = (high.amax(0) - low.amin(0)).square().sum(1) + EPSILON
    angles = (sizes[..., 0] / sizes[..., 1]).atan()
    aspect = (2 / math.pi * (angles[0] - angles[1])).square()
    weight = (aspect / (aspect - iou + 1 + EPSILON)).detach()
    result: Tensor = iou - distance / diagonal - weight * aspect
    return result


def cross_entropy(logits: Tensor, wanted: Tensor, positive_weight: float, gamma: float) -> Tensor:
    """The mean binary cross-entropy, which is the focal loss if `gamma` is positive."""
    weight = logits.new_tensor(positive_weight)
    each = functional.binary_cross_entropy_with_logits(logits, wanted, pos_weight=weight, reduction="none")
    if gamma > 0:
        error = torch.lerp(logits.sigmoid(), 1 - logits.sigmoid(), wanted)
        each = each * (0.75 - 0.5 * wanted) * error**gamma
    return each.mean()


def assign_all(levels: Sequence[Tensor], anchors: Tensor, targets: Tensor, hyp: Hyp) -> Matches:
    pairs = zip(levels, anchors, strict=True)
    return [assign(targets, sizes, logits.shape[2], logits.shape[3], hyp.anchor_t) for logits, sizes in pairs]


def losses(
    levels: Sequence[Tensor], anchors: Tensor, targets: Tensor, hyp: Hyp, imgsz: int, match: Matcher = assign_all
) -> Tensor:
    """The box, objectness and class terms with their gains. It needs several classes, and a match on each level."""
    matches = match(levels, anchors, targets, hyp)
    classes = levels[0].shape[-1] - 5
    terms = []
    for logits, sizes, balance, (places, wanted) in zip(levels, anchors, BALANCE, matches, strict=True):
        image, anchor, y, x, label = places.T
        matched = logits[image, anchor, y, x]
        doubled = 2 * matched[:, :4].sigmoid()
        quality = ciou(torch.cat([doubled[:, :2] - 0.5, doubled[:, 2:].square() * sizes[anchor]], 1), wanted)
        # One by one, so that the last match on a cell and anchor sets its target.
        objects = torch.zeros_like(logits[..., 4])
        for place, value in zip(places[:, :4].tolist(), quality.detach().clamp(min=0), strict=True):
            objects[tuple(place)] = value
        labels = functional.one_hot(label, classes).to(logits.dtype)
        labels = labels * (1 - hyp.label_smoothing) + hyp.label_smoothing / 2
        object_term = balance * cross_entropy(logits[..., 4], objects, hyp.obj_pw, hyp.fl_gamma)
        class_term = cross_entropy(matched[:, 5:], labels, hyp.cls_pw, hyp.fl_gamma)
        terms.append(torch.stack([(1 - quality).mean(), object_term, class_term]))
    gains = [hyp.box, hyp.obj * (imgsz / 640) ** 2, hyp.cls * classes / 80]
    return torch.stack(terms).sum(0) * levels[0].new_tensor(gains)
