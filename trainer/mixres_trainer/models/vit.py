"""A vision transformer whose position embeddings are interpolated to the input's size, as in Frehr et al."""

import math
from typing import Literal

import torch
from torch import Tensor, nn

from mixres_trainer.models.base import Count, Few, ModelSettings, Rate, Size, convolution
from mixres_trainer.models.resize import resize, resize_to_multiple

_DEFAULT_PATCHES = 8
_LARGEST_DEFAULT_PATCH = 32


class ViT(nn.Module):
    """A vision transformer for signals or images, from [batch, channels, *any size] to [batch, classes].

    The input is cut into patches of side `patch`: by default an eighth of the longer axis, and 32 at most. Position
    embeddings, fixed sinusoids plus learned ones, are held for the full `size` and interpolated to any other. Tokens of
    `width` values pass `depth` blocks, each with `heads` attention heads of `head_width` values and a perceptron with
    `mlp_width` hidden units. The logits are read from a class token.

    >>> import torch
    >>> network = ViT(channels=3, size=(32, 32), classes=10, patch=4)
    >>> network(torch.randn(2, 3, 8, 8)).shape
    torch.Size([2, 10])
    """

    fixed_positions: Tensor

    def __init__(
        self,
        channels: int,
        size: Size,
        classes: int,
        *,
        patch: int | None = None,
        width: int = 64,
        depth: int = 3,
        heads: int = 4,
        head_width: int = 16,
        mlp_width: int = 128,
        dropout: float = 0.0,
    ) -> None:
        super().__init__()
        self.patch = patch or min(math.ceil(max(size) / _DEFAULT_PATCHES), _LARGEST_DEFAULT_PATCH)
        patches = tuple(math.ceil(length / self.patch) for length in size)
        self.embed = convolution(size)(channels, width, self.patch, self.patch)
        self.register_buffer("fixed_positions", _sinusoids(width, patches), persistent=False)
        self.learned_positions = nn.Parameter(0.02 * torch.randn(1, width, *patches))
        self.class_token = nn.Parameter(0.02 * torch.randn(1, 1, width))
        self.layers = nn.Sequential(
            nn.Dropout(dropout), *(_Block(width, heads, head_width, mlp_width, dropout) for _ in range(depth))
        )
        self.head = nn.Sequential(nn.LayerNorm(width), nn.Linear(width, classes))

    def forward(self, batch: Tensor) -> Tensor:
        """Return the logits, [batch, classes]. An input that the patch does not divide is stretched until it does."""
        patches = self.embed(resize_to_multiple(batch, self.patch))
        patches = patches + resize(self.fixed_positions + self.learned_positions, patches.shape[2:])
        tokens = torch.cat([self.class_token.expand(batch.shape[0], -1, -1), patches.flatten(2).transpose(1, 2)], 1)
        logits: Tensor = self.head(self.layers(tokens)[:, 0])
        return logits


class _Block(nn.Module):
    """A pre-norm transformer block, self-attention and then a perceptron, on [batch, tokens, width]."""

    def __init__(self, width: int, heads: int, head_width: int, mlp_width: int, dropout: float) -> None:
        super().__init__()
        self.heads = heads
        self.split = nn.Sequential(nn.LayerNorm(width), nn.Linear(width, 3 * heads * head_width, bias=False))
        self.join = nn.Sequential(nn.Linear(heads * head_width, width), nn.Dropout(dropout))
        self.mlp = nn.Sequential(
            nn.LayerNorm(width),
            nn.Linear(width, mlp_width),
            nn.GELU(),
            nn.Dropout(dropout),
            nn.Linear(mlp_width, width),
            nn.Dropout(dropout),
        )

    def forward(self, tokens: Tensor) -> Tensor:
        queries, keys, values = self.split(tokens).unflatten(2, (3, self.heads, -1)).permute(2, 0, 3, 1, 4)
        attended = nn.functional.scaled_dot_product_attention(queries, keys, values)
        tokens = tokens + self.join(attended.transpose(1, 2).flatten(2))
        mixed: Tensor = tokens + self.mlp(tokens)
        return mixed


def _sinusoids(width: int, patches: Size) -> Tensor:
    """Return the fixed positions, [1, width, *patches]. Channels alternate between sine and cosine, then the axes."""
    places = torch.stack(torch.meshgrid([torch.arange(count) for count in patches], indexing="ij"))
    channel, turn = torch.arange(width).view(-1, *[1] * len(patches)), 2 * len(patches)
    angles = places[channel.flatten() // 2 % len(patches)] * 10_000 ** (-(channel // turn * turn) / width)
    return torch.where(channel % 2 == 0, angles.sin(), angles.cos())[None]


class ViTSettings(ModelSettings):
    """A recipe's `[model]` table for a `ViT`, which describes the fields."""

    family = "vit"

    name: Literal["vit"]
    patch: Count | None = None
    width: Count | None = None
    depth: Few | None = None
    heads: Few | None = None
    head_width: Count | None = None
    mlp_width: Count | None = None
    dropout: Rate | None = None

    def build(self, channels: int, size: Size, classes: int) -> ViT:
        return ViT(channels, size, classes, **self.options())
