"""ResNet-50 and DistilBERT in plain PyTorch, with random weights, so that timing them downloads nothing."""

from dataclasses import dataclass

import torch
from torch import Tensor, nn
from torch.nn import functional


@dataclass(frozen=True)
class Subject:
    model: nn.Module
    input_names: tuple[str, ...]
    size: int
    """An image's side, or the number of tokens."""

    def request(self, batch: int) -> dict[str, Tensor]:
        if len(self.input_names) == 1:
            return {self.input_names[0]: torch.randn(batch, 3, self.size, self.size)}
        ids = torch.randint(1000, (batch, self.size))
        return dict(zip(self.input_names, (ids, torch.ones_like(ids)), strict=True))


def _conv(channels: int, filters: int, size: int, stride: int = 1, gain: float = 1) -> nn.Sequential:
    conv, norm = nn.Conv2d(channels, filters, size, stride, size // 2, bias=False), nn.BatchNorm2d(filters)
    # Values keep their scale through the depth, as a trained network's do, so that 16 bits are really tried.
    nn.init.kaiming_normal_(conv.weight, nonlinearity="relu")
    nn.init.normal_(norm.bias, std=0.1)
    nn.init.constant_(norm.weight, gain)
    return nn.Sequential(conv, norm)


class _Bottleneck(nn.Module):
    def __init__(self, channels: int, width: int, stride: int) -> None:
        super().__init__()
        self.branch = nn.Sequential(
            _conv(channels, width, 1),
            nn.ReLU(inplace=True),
            _conv(width, width, 3, stride),
            nn.ReLU(inplace=True),
            _conv(width, 4 * width, 1, gain=0.25),
        )
        self.shortcut = nn.Identity() if channels == 4 * width else _conv(channels, 4 * width, 1, stride)

    def forward(self, x: Tensor) -> Tensor:
        return self.branch(x).add_(self.shortcut(x)).relu_()


def resnet50(depths: tuple[int, ...] = (3, 4, 6, 3), width: int = 64, side: int = 224) -> Subject:
    layers, channels = [_conv(3, width, 7, 2), nn.ReLU(inplace=True), nn.MaxPool2d(3, 2, 1)], width
    for stage, depth in enumerate(depths):
        for block in range(depth):
            layers.append(_Bottleneck(channels, width << stage, stride=2 if stage and not block else 1))
            channels = 4 * (width << stage)
    head = [nn.AdaptiveAvgPool2d(1), nn.Flatten(), nn.Linear(channels, 1000)]
    return Subject(nn.Sequential(*layers, *head).eval(), ("pixel_values",), side)


class _Block(nn.Module):
    def __init__(self, width: int, heads: int) -> None:
        super().__init__()
        self.heads, self.head_width = heads, width // heads
        self.query, self.key, self.value, self.out = (nn.Linear(width, width) for _ in range(4))
        self.inner = nn.Sequential(nn.Linear(width, 4 * width), nn.GELU(), nn.Linear(4 * width, width))
        self.first_norm, self.second_norm = (nn.LayerNorm(width, eps=1e-12) for _ in range(2))

    def forward(self, x: Tensor, mask: Tensor) -> Tensor:
        batch, tokens, width = x.shape
        split = [
            project(x).view(batch, tokens, self.heads, self.head_width).transpose(1, 2)
            for project in (self.query, self.key, self.value)
        ]
        mixed = functional.scaled_dot_product_attention(*split, attn_mask=mask)
        x = self.first_norm(self.out(mixed.transpose(1, 2).reshape(batch, tokens, width)) + x)
        return self.second_norm(self.inner(x) + x)


class _DistilBert(nn.Module):
    def __init__(self, depth: int, width: int, heads: int, words: int) -> None:
        super().__init__()
        self.words, self.positions = nn.Embedding(words, width), nn.Embedding(512, width)
        self.norm = nn.LayerNorm(width, eps=1e-12)
        self.blocks = nn.ModuleList(_Block(width, heads) for _ in range(depth))

    def forward(self, ids: Tensor, mask: Tensor) -> Tensor:
        x = self.norm(self.words(ids) + self.positions(torch.arange(ids.shape[1], device=ids.device)))
        visible = mask[:, None, None, :].bool()
        for block in self.blocks:
            x = block(x, visible)
        return x


def distilbert(
    depth: int = 6, width: int = 768, heads: int = 12, words: int = 30522, tokens: int = 128
) -> Subject:
    """It gives every token's state, so that no rival can skip a part of the last block."""
    return Subject(_DistilBert(depth, width, heads, words).eval(), ("input_ids", "attention_mask"), tokens)
