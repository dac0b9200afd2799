"""Writes a trained model or its adapter for other programs, and reads an adapter back."""

import json
from collections.abc import Collection, Sequence
from dataclasses import dataclass, replace
from functools import partial
from math import prod
from pathlib import Path
from typing import Any, BinaryIO, NamedTuple

import numpy as np
import onnx
import safetensors.numpy
from onnx import TensorProto, helper, numpy_helper

from ortdata._disk import FilePath, replacing
from ortdata._excerpts import quote_path, shorten
from ortdata._onnx.exporter import embed, for_inference, is_plain
from ortdata._onnx.model import Model, narrowed, widened
from ortdata._passes import adapters
from ortdata._runtime import read_adapter, write_adapter

# A protobuf message ends at 2 GiB, and the graph needs some of that.
_MAX_EMBEDDED = 2**31 - 2**26
_MIN_EXTERNAL = 1024
# The runtime maps external data into memory where it starts at a page.
_ALIGNMENT = 4096
_PEFT_CONFIG = "adapter_config.json"
# safetensors' own reader for NumPy lacks bfloat16.
_ELEMENTS = {"BF16": TensorProto.BFLOAT16, "F16": TensorProto.FLOAT16, "F32": TensorProto.FLOAT}
_ELEMENTS |= {"F64": TensorProto.DOUBLE, "I64": TensorProto.INT64}


class Trained(NamedTuple):
    """A model with its adapters attached, and its weights as they are now."""

    model: Model
    adaptation: adapters.Adaptation | None
    weights: dict[str, np.ndarray]
    # The weights that may differ from the file's.
    changed: Collection[str]


class LoadedAdapter(NamedTuple):
    """What a trainer starts again from: `weights` are the adapter's and those saved with it."""

    base: Model
    lora: adapters.LoRA
    weights: dict[str, np.ndarray]
    trainable: list[str]


def inference_model(trained: Trained, adapter_inputs: bool) -> onnx.ModelProto:
    model = deployed(trained, adapter_inputs)
    return for_inference(model, model.weights)


def save_model(trained: Trained, path: FilePath, adapter_inputs: bool) -> None:
    """One file where it fits, else with the weights in ``<path>.data``, which are not copied."""
    model, data_path = deployed(trained, adapter_inputs), Path(f"{Path(path)}.data")
    # The source may be replaced as a whole, but must not lose its external data alone.
    with replacing(path, keep=model.files[1:]) as draft:
        if not is_too_large(model):
            write_model(model, draft)
            return
        keep = () if model.files[:1] == (Path(path).absolute(),) else model.files
        with replacing(data_path, keep) as data:
            write_model(model, draft, (data, data_path.name))


def is_too_large(model: Model) -> bool:
    """For one file."""
    return sum(map(_size, model.skeleton.graph.initializer)) > _MAX_EMBEDDED


def write_model(model: Model, path: Path, external: tuple[Path, str] | None = None) -> None:
    """`external` is where the weights are written, and the name that the model gives that file."""
    if external is None:
        _write_whole(model, path)
        return
    with open(external[0], "wb") as file:
        proto = for_inference(model, model.weights, partial(_append, file, external[1]))
    path.write_bytes(proto.SerializeToString())


@dataclass(frozen=True)
class _RawData:
    """A weight's bytes, read only as they are written: the weight may be a sum with an adapter."""

    name: str
    element: int
    size: int

    def __len__(self) -> int:
        return self.size

    def of(self, model: Model) -> memoryview:
        value = narrowed(self.name, model.weights[self.name], self.element)
        return np.ascontiguousarray(value).data


def _write_whole(model: Model, path: Path) -> None:
    """Writes one weight at a time. protobuf would hold them all three times more."""
    raw: dict[str, _RawData] = {}

    def set_aside(stub: onnx.TensorProto, value: np.ndarray) -> None:
        if value.nbytes < _MIN_EXTERNAL or not is_plain(value):
            embed(stub, value)
        else:
            stub.dims[:] = value.shape
            raw[stub.name] = _RawData(stub.name, stub.data_type, value.nbytes)

    proto, tensors = for_inference(model, model.weights, set_aside), []
    for stub in proto.graph.initializer:
        data = _field(stub.RAW_DATA_FIELD_NUMBER, [raw[stub.name]]) if stub.name in raw else []
        tensors += _field(proto.graph.INITIALIZER_FIELD_NUMBER, [stub.SerializeToString(), *data])
    proto.graph.ClearField("initializer")
    graph = _field(proto.GRAPH_FIELD_NUMBER, [proto.graph.SerializeToString(), *tensors])
    proto.ClearField("graph")
    with open(path, "wb") as file:
        for part in (proto.SerializeToString(), *graph):
            file.write(part.of(model) if isinstance(part, _RawData) else part)


def _field(number: int, parts: list[Any]) -> list[Any]:
    """A length-delimited field of protobuf's wire format: its tag, a varint, and the bytes."""
    start, size = bytearray([number << 3 | 2]), sum(map(len, parts))
    while size > 127:
        start.append(size & 127 | 128)
        size >>= 7
    return [start, bytes([size]), *parts]


def deployed(trained: Trained, adapter_inputs: bool) -> Model:
    """The model with its current weights, and with any adapter in the form that is exported."""
    model, adaptation, weights, changed = trained
    if adaptation is None:
        if adapter_inputs:
            raise ValueError("adapter_inputs=True needs a trainer that has an `adapter`.")
        return replace(model, weights=weights)
    if adapter_inputs:
        return adapters.with_adapter_inputs(model, adaptation, weights, changed)
    return adapters.merged(model, adaptation, weights)


def _size(stub: onnx.TensorProto) -> int:
    """Its bytes, or more for a type of under 8 bits."""
    return prod(stub.dims) * helper.tensor_dtype_to_np_dtype(stub.data_type).itemsize


def _append(file: BinaryIO, location: str, stub: onnx.TensorProto, value: np.ndarray) -> None:
    """Write the weight at the end of the file of external data, unless it is small or text."""
    if value.nbytes < _MIN_EXTERNAL or stub.data_type == stub.STRING:
        embed(stub, value)
        return
    file.write(bytes(-file.tell() % _ALIGNMENT))
    start = file.tell()
    plain = np.ascontiguousarray(value).data if is_plain(value) else None
    file.write(plain or numpy_helper.from_array(value).raw_data)
    stub.data_location = stub.EXTERNAL
    place = {"location": location, "offset": start, "length": file.tell() - start}
    for key, entry in place.items():
        stub.external_data.add(key=key, value=str(entry))


def save_adapter(trained: Trained, path: FilePath) -> None:
    (model, adaptation, weights, changed), path = trained, Path(path)
    if adaptation is None:
        raise ValueError("This trainer has no adapter. Give it one as Trainer(adapter=LoRA()).")
    if path.suffix not in (".safetensors", ".onnx_adapter"):
        raise ValueError(
            f"The path is {quote_path(path)}, but must end in .safetensors for peft, or in "
            ".onnx_adapter for ONNX Runtime."
        )
    path.parent.mkdir(parents=True, exist_ok=True)
    with replacing(path, keep=model.files) as draft:
        if path.suffix == ".onnx_adapter":
            write_adapter(adapters.runtime_arrays(model, adaptation, weights, changed), draft)
            return
        config, arrays = adapters.peft_files(adaptation, weights, changed)
        draft.write_bytes(safetensors.numpy.save(arrays, {"format": "pt"}))
        with replacing(path.with_name(_PEFT_CONFIG)) as beside:
            beside.write_text(json.dumps(config, indent=2), encoding="utf-8")


def load_adapter(trained: Trained, path: FilePath, trainable: Sequence[str]) -> LoadedAdapter:
    """Read an adapter and check it against the model, which stays as it is."""
    model, adaptation, weights, changed = trained
    weights = weights | {name: weights[name].copy() for name in changed}
    base = adaptation.base if adaptation else replace(model, weights=weights)
    lora = replace(adaptation.lora, targets=None) if adaptation else adapters.LoRA()
    path = Path(path, "adapter_model.safetensors") if Path(path).is_dir() else Path(path)
    try:
        if path.suffix not in (".safetensors", ".onnx_adapter"):
            raise ValueError("it is neither peft's folder, a .safetensors nor an .onnx_adapter")
        content = path.read_bytes()
        if path.suffix == ".onnx_adapter":
            arrays = {name: widened(x) for name, x in read_adapter(path).items()}
            loaded = adapters.from_runtime(base, arrays, lora)
        else:
            config = json.loads(path.with_name(_PEFT_CONFIG).read_bytes())
            theirs, loaded = adapters.from_peft(base, config, _safetensors(content))
            lora = replace(theirs, dropout=lora.dropout) if adaptation else theirs
        if not loaded:
            raise ValueError("it is empty")
    except (OSError, MemoryError):
        raise
    except Exception as error:
        reason = shorten(error, 600).rstrip(".")
        if type(error) is not ValueError:
            reason = f"it is damaged, or no LoRA adapter ({type(error).__name__}: {reason})"
        raise ValueError(f"Cannot load the adapter {quote_path(path)}: {reason}.") from error
    # What trained besides an adapter trains on. A trainer that had none trains what was saved.
    besides = set(trainable).difference(adaptation.parameters) if adaptation else loaded
    return LoadedAdapter(base, lora, loaded, [name for name in trainable if name in besides])


def _safetensors(content: bytes) -> dict[str, np.ndarray]:
    arrays = {}
    for name, each in safetensors.deserialize(content):
        dtype = helper.tensor_dtype_to_np_dtype(_ELEMENTS[each["dtype"]])
        arrays[name] = widened(np.frombuffer(each["data"], dtype).reshape(each["shape"]))
    return arrays
