"""The metadata entry ``ortdata.table`` of a table model, also of one in an estimator's pickle."""

from typing import Any

import onnx


def upgraded(card: dict[str, Any], version: int, graph: onnx.GraphProto) -> dict[str, Any]:
    """The card in the current format."""
    if version < 2:
        # Only the graph's lookups held the categories.
        card["categories"] = {
            card["inputs"][node.input[0]][0]: [text.decode() for text in attribute.strings]
            for node in graph.node
            if node.op_type == "LabelEncoder" and node.input[0] in card["inputs"]
            for attribute in node.attribute
            if attribute.name == "keys_strings"
        }
    if version < 3:
        # The order of dates was all that was recorded of a column's notation.
        card["readings"] = {
            column: {"kind": "date", "date_order": order}
            for column, order in card.pop("date_orders", {}).items()
        }
    return card
