"""The transformer, and the sizes of the batches, that the training benchmarks share."""

from sonnx_q import autograd, layer, model
from sonnx_q.tensor import Tensor

IMAGES = (8, 3, 224, 224)
BATCH, LENGTH, WORDS, WIDTH, HEADS, DEPTH = 16, 128, 2000, 256, 4, 4


class Block(layer.Layer):
    def __init__(self) -> None:
        super().__init__()
        self.first, self.attention = layer.LayerNorm(), layer.MultiHeadAttention(WIDTH, HEADS, is_causal=True)
        self.second, self.up, self.down = layer.LayerNorm(), layer.Linear(4 * WIDTH), layer.Linear(WIDTH)

    def forward(self, x: Tensor) -> Tensor:
        x = x + self.attention(self.first(x))
        return x + self.down(autograd.gelu(self.up(self.second(x))))


class Transformer(model.Model):
    def __init__(self) -> None:
        super().__init__()
        self.words, self.blocks = layer.Embedding(WORDS, WIDTH), [Block() for _ in range(DEPTH)]
        self.head = layer.Linear(WORDS)

    def forward(self, ids: Tensor) -> Tensor:
        x = self.words(ids)
        for block in self.blocks:
            x = block(x)
        return self.head(x)
