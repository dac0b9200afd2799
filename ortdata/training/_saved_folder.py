"""Writes a trained model as the folder that it came from."""

from collections.abc import Iterable
from typing import Any

import onnx

from ortdata._disk import FilePath
from ortdata._folders import ADAPTER, Configs, Folder, writing
from ortdata._onnx.exporter import with_base_outputs
from ortdata.training._exporting import Trained, deployed, is_too_large, save_adapter, write_model

_JS = "transformers.js_config"


def save_folder(
    trained: Trained,
    path: FilePath,
    labels: Iterable[Any] | None,
    configs: Configs,
    adapter_inputs: bool,
) -> None:
    folder = trained.model.folder
    model = with_base_outputs(deployed(trained, adapter_inputs), folder)
    is_external = folder.has_external_data or is_too_large(model)
    changes = _label_keys(folder, model.skeleton.graph.output[0], labels)
    changes |= _external_data_keys(folder, is_external)
    if changes and (given := configs.get("config.json", {})) is not None:
        configs = {**configs, "config.json": changes | dict(given)}
    with writing(path, folder, configs) as draft:
        file = draft / folder.model_name
        # transformers.js looks for this name alone. The others read it from the model.
        data = file.with_name(f"{file.name}_data")
        write_model(model, file, (data, data.name) if is_external else None)
        if adapter_inputs:
            save_adapter(trained, file.with_name(ADAPTER))


def _label_keys(
    folder: Folder, output: onnx.ValueInfoProto, labels: Iterable[Any] | None
) -> dict[str, Any]:
    """A new head never keeps the labels of the old."""
    dims = output.type.tensor_type.shape.dim
    widths = [dim.dim_value for dim in dims[1:] if dim.dim_value]
    if labels is None:
        if not (folder.graft and folder.graft.has_weights and widths):
            return {}
        labels = [f"LABEL_{index}" for index in range(widths[-1] if len(dims) < 4 else widths[0])]
    if isinstance(labels, str | dict | set):
        raise TypeError(f"labels is {labels!r:.80}, but must list a name for each class, in order.")
    names = [*map(str, labels)]
    if len(set(names)) < len(names) or (widths and len(names) not in widths):
        raise ValueError(
            f"labels has {len(set(names))} distinct names in {len(names)}, but must have one for "
            f"each class of the output {output.name!r}, whose rows have the lengths {widths}."
        )
    keys = {"id2label": dict(enumerate(names)), "label2id": {x: i for i, x in enumerate(names)}}
    stated = folder.config("config.json").keys() & {"num_labels", "num_classes"}
    return keys | dict.fromkeys(stated, len(names))


def _external_data_keys(folder: Folder, is_external: bool) -> dict[str, Any]:
    """transformers.js fetches the external data only if it is told to."""
    stated, key = folder.config("config.json").get(_JS) or {}, "use_external_data_format"
    if "config.json" not in folder.files or not (is_external or key in stated):
        return {}
    return {_JS: stated | {key: is_external}}
