"""Exports common kinds of CNN with random weights, into `models/cnns/`, for `small_models.py` to time."""

from collections.abc import Callable
from typing import Any

import torch
import transformers
from torch import Tensor, nn
from torch.nn import functional
from zoo import FOLDER


def unit(channels: int, filters: int, size: int = 3, stride: int = 1, function: Any = nn.ReLU) -> nn.Module:
    conv = nn.Conv2d(channels, filters, size, stride, size // 2, bias=False)
    return nn.Sequential(conv, nn.BatchNorm2d(filters), function())


class Logits(nn.Module):
    def __init__(self, model: nn.Module) -> None:
        super().__init__()
        self.model = model

    def forward(self, x: Tensor) -> Tensor:
        return self.model(x).logits


class UNet(nn.Module):
    def __init__(self) -> None:
        super().__init__()
        self.down = nn.ModuleList(
            nn.Sequential(unit(a, b), unit(b, b)) for a, b in ((3, 32), (32, 64), (64, 128))
        )
        self.learned_up, self.middle = nn.ConvTranspose2d(128, 64, 2, 2), unit(128, 64)
        self.head = nn.Sequential(unit(96, 32), nn.Conv2d(32, 2, 1))

    def forward(self, x: Tensor) -> Tensor:
        fine = self.down[0](x)
        medium = self.down[1](functional.max_pool2d(fine, 2))
        coarse = self.down[2](functional.max_pool2d(medium, 2))
        medium = self.middle(torch.cat([self.learned_up(coarse), medium], 1))
        return self.head(
            torch.cat([functional.interpolate(medium, scale_factor=2.0, mode="bilinear"), fine], 1)
        )


class PartialStage(nn.Module):
    """Halves the image, and then convolves half of the channels further, as YOLO's stages do."""

    def __init__(self, channels: int, filters: int, stride: int = 2) -> None:
        super().__init__()
        self.half_size = half = filters // 2
        self.enter = unit(channels, filters, 3, stride, nn.SiLU)
        self.branch = nn.Sequential(unit(half, half, function=nn.SiLU), unit(half, half, function=nn.SiLU))
        self.leave = unit(3 * half, filters, 1, function=nn.SiLU)

    def forward(self, x: Tensor) -> Tensor:
        kept, taken = self.enter(x).split(self.half_size, 1)
        return self.leave(torch.cat([kept, taken, taken + self.branch(taken)], 1))


class Detector(nn.Module):
    def __init__(self) -> None:
        super().__init__()
        self.fine = nn.Sequential(unit(3, 16, 3, 2, nn.SiLU), PartialStage(16, 32), PartialStage(32, 64))
        self.coarse = PartialStage(64, 128)
        self.head = nn.Sequential(PartialStage(192, 64, stride=1), nn.Conv2d(64, 84, 1))

    def forward(self, x: Tensor) -> Tensor:
        fine = self.fine(x)
        coarse = functional.interpolate(self.coarse(fine), scale_factor=2.0)
        return self.head(torch.cat([coarse, fine], 1)).flatten(2)


class DenseBlock(nn.Module):
    def __init__(self) -> None:
        super().__init__()
        self.stem = nn.Sequential(unit(3, 64, 7, 2), nn.MaxPool2d(3, 2, 1))
        self.layers = nn.ModuleList(
            nn.Sequential(
                nn.BatchNorm2d(channels), nn.ReLU(), unit(channels, 128, 1), nn.Conv2d(128, 32, 3, padding=1)
            )
            for channels in range(64, 256, 32)
        )

    def forward(self, x: Tensor) -> Tensor:
        x = self.stem(x)
        for layer in self.layers:
            x = torch.cat([x, layer(x)], 1)
        return x.mean((2, 3))


def style_transfer() -> nn.Module:
    stages = (
        nn.Sequential(
            nn.ReflectionPad2d(size // 2),
            nn.Conv2d(a, b, size, stride),
            nn.InstanceNorm2d(b, affine=True),
            nn.ReLU(),
        )
        for a, b, size, stride in ((3, 32, 9, 1), (32, 64, 3, 2), (64, 64, 3, 1))
    )
    return nn.Sequential(
        *stages, nn.ConvTranspose2d(64, 32, 3, 2, 1, 1), nn.ReLU(), nn.Conv2d(32, 3, 3, padding=1)
    )


def super_resolution() -> nn.Module:
    features = (nn.Conv2d(3, 64, 5, padding=2), nn.PReLU(64), nn.Conv2d(64, 32, 3, padding=1), nn.PReLU())
    return nn.Sequential(*features, nn.Conv2d(32, 27, 3, padding=1), nn.PixelShuffle(3))


def configured(family: str, task: str = "ImageClassification", **settings: Any) -> Callable[[], nn.Module]:
    config = getattr(transformers, f"{family}Config")(**settings)
    return lambda: Logits(getattr(transformers, f"{family}For{task}")(config))


# By name: the side of the image, and what makes the model.
MODELS: dict[str, tuple[int, Callable[[], nn.Module]]] = {
    "convnext_tiny": (224, configured("ConvNext")),
    "dense_block": (224, DenseBlock),
    "detector": (320, Detector),
    "efficientnet_b0": (
        224,
        configured("EfficientNet", width_coefficient=1.0, depth_coefficient=1.0, hidden_dim=1280),
    ),
    "mobilenet_v2": (224, configured("MobileNetV2", tf_padding=False)),
    "regnet_y_400mf": (
        224,
        configured("RegNet", hidden_sizes=[48, 104, 208, 440], depths=[1, 3, 6, 6], groups_width=8),
    ),
    "segformer_b0": (224, configured("Segformer", "SemanticSegmentation")),
    "style_transfer": (128, style_transfer),
    "super_resolution": (96, super_resolution),
    "unet": (128, UNet),
}


def main() -> None:
    folder = FOLDER / "cnns"
    folder.mkdir(parents=True, exist_ok=True)
    for name, (side, make) in MODELS.items():
        torch.manual_seed(0)
        model = make()
        # One batch sets the norms' statistics, so that activations neither vanish nor explode.
        for norm in model.modules():
            if isinstance(norm, nn.BatchNorm2d):
                norm.momentum = 1.0
                nn.init.uniform_(norm.weight, 0.5, 1)
                nn.init.normal_(norm.bias, 0, 0.2)
        with torch.no_grad():
            model.train()(torch.randn(2, 3, side, side))
        torch.onnx.export(
            model.eval(),
            (torch.randn(1, 3, side, side),),
            folder / f"{name}.onnx",
            dynamo=False,
            opset_version=17,
        )


if __name__ == "__main__":
    main()
