"""The pass that turns all but the large matmuls and convolutions into generated kernels."""

from dataclasses import replace
from typing import Any

import numpy as np

from ortdata._backends.compilation import Compilation
from ortdata._backends.cuda.launches import Launch, launches
from ortdata._backends.cuda.selection import CudaSelection
from ortdata._backends.native.buffers import Strided
from ortdata._backends.native.fusion import fuse
from ortdata._backends.native.regions import Regions
from ortdata._backends.native.selection import Selection
from ortdata._ir import COMPOSITE_DOMAIN, RUNTIME_DOMAIN, Graph, Node, Tensor


def lower_to_launches(unit: Compilation) -> Compilation:
    selection = CudaSelection(list(unit.outputs.values()), unit.options.tf32)
    fuse(selection)
    regions = _LaunchedRegions(unit.graph, selection)
    for node in selection.nodes:
        regions.add(node)
    outputs = {name: regions.export(x) for name, x in unit.outputs.items()}
    nodes, kernels = regions.launched(unit.options.device)
    return replace(unit, outputs=outputs, nodes=nodes, kernels=kernels)


class _LaunchedRegions(Regions):
    """Each region is a few launches, and every buffer a tensor that the runtime allocates."""

    def __init__(self, graph: Graph, selection: Selection) -> None:
        super().__init__(graph, selection)
        self._published: dict[Strided, Tensor] = {}

    def publish(self, view: Strided, under: Tensor | None = None) -> Tensor:
        """A tensor under another shape is the runtime's Reshape, which moves nothing."""
        if under is not None:
            return super().publish(view, under)
        if view not in self._published:
            is_known = view.is_whole and view.buffer.tensor is not None
            self._published[view] = self._reshaped(view) if is_known else super().publish(view)
        return self._published[view]

    def launched(self, device: str) -> tuple[list[Node], dict[str, str]]:
        """The nodes, and the source of each kernel by its name."""
        nodes, kernels = [], {}
        for index, region in enumerate([*launches(self.assembler.regions), []]):
            nodes += self._between.get(index, [])
            for launch in region:
                nodes.append(self._node(launch, device))
                kernels[launch.name] = launch.source
        return nodes, kernels

    def _node(self, launch: Launch, device: str) -> Node:
        for buffer in (x for x in launch.outputs if x.tensor is None):
            buffer.tensor = self._new_tensor(buffer.dtype, buffer.shape)
        inputs: list[Any] = [x.tensor for x in launch.inputs]
        outputs: list[Any] = [x.tensor for x in launch.outputs]
        op = "Launch" if device.startswith("cuda") else "SimulatedLaunch"
        # The operator must have an input.
        inputs = inputs or [self._graph.constant(0)]
        return Node(op, inputs, {"program": launch.program(device)}, 0, COMPOSITE_DOMAIN, outputs)

    def _reshaped(self, view: Strided) -> Tensor:
        whole, ready = view.buffer.tensor, self.assembler.ready
        assert whole is not None
        if whole.known_shape == view.shape:
            return whole
        result = self._new_tensor(view.dtype, view.shape)
        ready[result] = ready.get(whole, 0)
        inputs = [whole, self._graph.ints(view.shape)]
        self._between[ready[result]].append(Node("Reshape", inputs, {}, 0, outputs=[result]))
        return result

    def _leave_to_runtime(self, node: Node) -> None:
        """cuBLAS reads a transposed matrix where it lies."""
        if node.op == "MatMul" and not node.domain and node.output.dtype == np.float32:
            flags = [self._lies_transposed(x) for x in node.inputs]
            if any(flags) and min(x.rank for x in node.inputs) >= 2:
                inputs = [
                    self.publish(self.view_of(x).swapped()) if flag else x
                    for x, flag in zip(node.inputs, flags, strict=True)
                ]
                settings = dict(zip(("transA", "transB"), map(int, flags), strict=True))
                node = replace(
                    node,
                    op="FusedMatMul",
                    domain=RUNTIME_DOMAIN,
                    inputs=inputs,
                    attributes=settings,
                )
        super()._leave_to_runtime(node)

    def _lies_transposed(self, x: Tensor) -> bool:
        if x.rank < 2 or not self._selection.is_native(self._selection.resolve(x)):
            return False
        view = self.view_of(x)
        return view.strides[-2] == 1 and not view.has_plain_rows
