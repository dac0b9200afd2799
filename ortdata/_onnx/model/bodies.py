"""Questions about the bodies of If, Loop and Scan."""

from collections.abc import Iterable, Iterator, Sequence

import onnx
from onnx import helper

from ortdata._ir import Kind, operator_of
from ortdata._onnx.model.protos import attribute, names_read, standard_op, subgraphs


def flattened(nodes: Iterable[onnx.NodeProto]) -> Iterator[onnx.NodeProto]:
    """The nodes with each body's own in its place, to follow what depends on what. They cannot run.

    A Sum stands for each value that enters or leaves a body. What a loop carries is taken to depend
    on all that the loop reads, and its outputs on all that it carries.
    """
    for node in nodes:
        if operator_of(node).kind is not Kind.CONTROL_FLOW:
            yield node
            continue
        bodies, carried = subgraphs(node), _carried(node)
        for body in bodies:
            for place, (port, given) in enumerate(zip(body.input, node.input, strict=False)):
                yield _link(names_read(node) if place in carried else [given], port.name)
            yield from flattened(body.node)
        ends = [[port.name for port in body.output[node.op_type == "Loop" :]] for body in bodies]
        for place, name in enumerate(node.output):
            sources = [end[index] for end in ends for index in (place, *range(len(carried)))]
            yield _link(sources, name)


def invariant_states(loop: onnx.NodeProto) -> list[int]:
    """The places, among what a Loop carries, of what its body gives back as it came."""
    (body,) = subgraphs(loop)
    copied = {n.output[0]: n.input[0] for n in body.node if standard_op(n) == "Identity"}
    pairs = enumerate(zip(body.input[2:], body.output[1:], strict=False))
    return [place for place, (old, new) in pairs if copied.get(new.name, new.name) == old.name]


def _carried(node: onnx.NodeProto) -> range:
    """The places of a loop's states among its inputs."""
    if node.op_type == "Scan":
        return range(len(node.input) - attribute(node, "num_scan_inputs"))
    return range(2, len(node.input))


def _link(sources: Sequence[str], name: str) -> onnx.NodeProto:
    return helper.make_node("Sum", [source for source in sources if source], [name])
