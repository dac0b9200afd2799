"""Builds ONNX models from layers.

>>> model = sequential([Linear(64), ReLU(), Linear(3)], input_shape=20, seed=0)
>>> [weight.name for weight in model.graph.initializer]
['0.weight', '0.bias', '2.weight', '2.bias']
"""

from ortdata.layers._activations import GELU, LeakyReLU, ReLU, Sigmoid, Softmax, Tanh
from ortdata.layers._dense import Dropout, Embedding, Flatten, Linear
from ortdata.layers._layer import Layer
from ortdata.layers._models import sequential, with_head
from ortdata.layers._norms import BatchNorm, LayerNorm
from ortdata.layers._sequences import LSTM, FirstStep, LastStep, MeanPool
from ortdata.layers._spatial import AveragePool, Conv, GlobalAveragePool, GlobalMaxPool, MaxPool

__all__ = [
    "GELU",
    "LSTM",
    "AveragePool",
    "BatchNorm",
    "Conv",
    "Dropout",
    "Embedding",
    "FirstStep",
    "Flatten",
    "GlobalAveragePool",
    "GlobalMaxPool",
    "LastStep",
    "Layer",
    "LayerNorm",
    "LeakyReLU",
    "Linear",
    "MaxPool",
    "MeanPool",
    "ReLU",
    "Sigmoid",
    "Softmax",
    "Tanh",
    "sequential",
    "with_head",
]

# Pickles name the public module.
for _name in __all__:
    globals()[_name].__module__ = __name__
