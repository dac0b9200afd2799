"""What the ONNX standard says of an operator, at the one opset that ortdata writes."""

from functools import cache
from typing import Any

import onnx
from onnx import defs, helper, numpy_helper

# The newest that onnxruntime-training 1.19.2 loads.
OPSET = 21
IR_VERSION = 10
ML_DOMAIN = "ai.onnx.ml"
# That of ONNX Runtime's own operators.
RUNTIME_DOMAIN = "com.microsoft"


@cache
def schema_of(op: str, domain: str = "") -> defs.OpSchema | None:
    """An operator that is newer than OPSET gets its newest schema."""
    if not defs.has(op, domain):
        return None
    if not domain and defs.has(op, OPSET, domain):
        return defs.get_schema(op, OPSET, domain)
    return defs.get_schema(op, domain)


@cache
def default_attributes(op: str, domain: str = "") -> dict[str, Any]:
    schema = schema_of(op, domain)
    described = schema.attributes if schema else {}
    return {
        name: read_attribute(attribute.default_value)
        for name, attribute in described.items()
        if attribute.default_value.type
    }


def read_attribute(attribute: onnx.AttributeProto) -> Any:
    """The attribute as plain Python: text is `str`, and a tensor an array."""
    value = helper.get_attribute_value(attribute)
    match attribute.type:
        case attribute.STRING:
            return value.decode()
        case attribute.STRINGS:
            return [text.decode() for text in value]
        case attribute.TENSOR:
            return numpy_helper.to_array(value)
    return value


def write_attribute(op: str, domain: str, name: str, value: Any) -> onnx.AttributeProto:
    schema = schema_of(op, domain)
    described: Any = schema.attributes.get(name) if schema else None
    if hasattr(value, "dtype") and (described is None or described.type.name == "TENSOR"):
        value = numpy_helper.from_array(value)
    elif described is not None and described.type.name == "FLOAT":
        value = float(value)
    kind: Any = int(described.type) if described is not None else None
    return helper.make_attribute(name, value, attr_type=kind)
