"""A user's model, in the form that is traced and from which it is written back."""

from dataclasses import dataclass, field
from pathlib import Path
from typing import Self

import numpy as np
import onnx

from ortdata._folders import Folder
from ortdata._ir import is_float, read_type
from ortdata._onnx.model.precision import traced_type


@dataclass(frozen=True)
class Port:
    """An input or output as it is traced. None is a dynamic dimension, or an unknown rank."""

    dtype: np.dtype
    shape: tuple[int | None, ...] | None

    @classmethod
    def of(cls, value: onnx.ValueInfoProto) -> Self:
        dtype, dims = read_type(value.type, {}, np.dtype(object))
        if dims is None:
            return cls(traced_type(dtype), None)
        shape = tuple(dim if isinstance(dim, int) and dim > 0 else None for dim in dims)
        return cls(traced_type(dtype), shape)

    def dims(self, name: str) -> list[int | str]:
        """The shape as `Graph.input` takes it, with a free first axis shared by all inputs."""
        if self.shape is None:
            raise ValueError(f"The model does not state the rank of its input {name!r:.200}.")
        return [n or (f"{name}:{axis}" if axis else "rows") for axis, n in enumerate(self.shape)]


@dataclass(frozen=True)
class TextEncoder:
    """The part of a file that turns text into numbers, as a model of its own."""

    model: bytes
    inputs: dict[str, Port]
    outputs: list[str]


@dataclass(frozen=True)
class Model:
    # The file at its own opset, with the initializers' data left out.
    skeleton: onnx.ModelProto
    # The same computation at OPSET, with float32 for any narrower float.
    nodes: list[onnx.NodeProto]
    inputs: dict[str, Port]
    outputs: dict[str, Port]
    # Every initializer, and the coefficients of ai.onnx.ml. Arrays are replaced, never written to.
    weights: dict[str, np.ndarray]
    # The weights that the file shows to be masks, tables or statistics, and not parameters.
    constants: frozenset[str]
    # Parameters that train only if asked for, since they look like fixed filters or tables.
    frozen: frozenset[str] = frozenset()
    # Why each of those does not train, and why others that do train are in doubt.
    guesses: dict[str, str] = field(default_factory=dict)
    # The weights of rank 0 that are parameters. Most are literals.
    scalars: frozenset[str] = frozenset()
    # For each weight that was untied from an equal one, that one's name.
    copies: dict[str, str] = field(default_factory=dict)
    # Whether it was read from a checkpoint or a pickle, and not from the user's file.
    is_stored: bool = False
    # Where there is one, its outputs are among `inputs`, and the text that it reads is not.
    text: TextEncoder | None = None
    # The files that it was read from: the model's own, then those of its external data.
    files: tuple[Path, ...] = ()
    # The tokenizer and the configs that came with it, if any.
    folder: Folder = field(default_factory=Folder)
    # The file before the importer changed it, to check against. A stored model has none.
    original: "Model | None" = None

    def is_parameter(self, name: str) -> bool:
        """Whether a weight may change, so that nothing may be concluded from its values."""
        weight = self.weights[name]
        is_literal = name in self.constants or not (weight.ndim or name in self.scalars)
        return is_float(weight.dtype) and not is_literal

    @property
    def fixed_rows(self) -> int | None:
        """The batch size that the model cannot do without, if there is one."""
        shapes = [port.shape for port in self.inputs.values() if port.shape]
        if any(shape[0] is None for shape in shapes):
            # The others may then be single numbers, or have their rows on a later axis.
            shapes = [shape for shape in shapes if None not in shape and set(shape) != {1}]
        lengths = {shape[0] for shape in shapes}
        return lengths.pop() if len(lengths) == 1 else None
