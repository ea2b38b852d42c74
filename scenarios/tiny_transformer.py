"""A tiny transformer that predicts the next byte, and its perplexity."""

import torch
from torch import nn


class Transformer(nn.Module):
    def __init__(self, context: int = 32, width: int = 48, layers: int = 2, dropout: float = 0.0):
        super().__init__()
        self.bytes, self.places = nn.Embedding(256, width), nn.Embedding(context, width)
        self.layers = nn.ModuleList(
            nn.TransformerEncoderLayer(
                width, 4, 4 * width, dropout, batch_first=True, norm_first=True
            )
            for _ in range(layers)
        )
        self.norm, self.head = nn.LayerNorm(width), nn.Linear(width, 256)
        self.register_buffer("mask", nn.Transformer.generate_square_subsequent_mask(context))

    def forward(self, text: torch.Tensor) -> torch.Tensor:
        x = self.bytes(text) + self.places.weight
        for layer in self.layers:
            x = layer(x, self.mask, is_causal=True)
        return self.head(self.norm(x))


def score(outputs: torch.Tensor, targets: torch.Tensor) -> dict[str, float]:
    loss = nn.functional.cross_entropy(outputs.flatten(0, 1), targets.flatten())
    return {"perplexity": loss.exp().item()}
