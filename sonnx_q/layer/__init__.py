"""SINGA's `layer` module, with what transformers need.

A layer is made with its settings and called on Tensors. Most size their parameters by the first input. Images
are (batch, channels, height, width). A setting or an input that does not fit raises `InputError`.
"""

from sonnx_q.layer.base import Layer
from sonnx_q.layer.dense import Embedding, Gemm, Linear, MultiHeadAttention
from sonnx_q.layer.norms import BatchNorm2d, LayerNorm, RMSNorm
from sonnx_q.layer.plain import (
    GELU,
    Add,
    BinaryCrossEntropy,
    Cat,
    CrossEntropy,
    Dropout,
    Flatten,
    MeanSquareError,
    ReLU,
    Reshape,
    Sigmoid,
    SiLU,
    SoftMax,
    SoftMaxCrossEntropy,
)
from sonnx_q.layer.recurrent import LSTM, RNN
from sonnx_q.layer.windows import (
    AvgPool1d,
    AvgPool2d,
    Conv2d,
    ConvTranspose2d,
    MaxPool1d,
    MaxPool2d,
    Pooling2d,
    SeparableConv2d,
)

__all__ = [
    "GELU",
    "LSTM",
    "RNN",
    "Add",
    "AvgPool1d",
    "AvgPool2d",
    "BatchNorm2d",
    "BinaryCrossEntropy",
    "Cat",
    "Conv2d",
    "ConvTranspose2d",
    "CrossEntropy",
    "Dropout",
    "Embedding",
    "Flatten",
    "Gemm",
    "Layer",
    "LayerNorm",
    "Linear",
    "MaxPool1d",
    "MaxPool2d",
    "MeanSquareError",
    "MultiHeadAttention",
    "Pooling2d",
    "RMSNorm",
    "ReLU",
    "Reshape",
    "SeparableConv2d",
    "SiLU",
    "Sigmoid",
    "SoftMax",
    "SoftMaxCrossEntropy",
]
