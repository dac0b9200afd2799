"""The native back end's pass."""

from dataclasses import replace
from math import inf

import numpy as np

from ortdata._backends.compilation import Compilation, Pipeline
from ortdata._backends.native.commit import commit, store_node
from ortdata._backends.native.epilogues import fuse_epilogues
from ortdata._backends.native.fusion import fuse, join_operands, use_bfloat16
from ortdata._backends.native.regions import Regions
from ortdata._backends.native.rematerialization import rematerialize
from ortdata._backends.native.scheduling import in_running_order
from ortdata._backends.native.selection import Selection
from ortdata._backends.native.sparse_gradients import leave_unwritten, make_sparse
from ortdata._ir import Tensor, length_of
from ortdata._runtime import threads_for

# The first row of each step's batch, for a program that takes several steps in one call.
STARTS = "ortdata:starts"
# A larger step gains nothing from sharing a call, and would hold back Ctrl-C.
_REPEAT_UP_TO = 2**22


def lower_to_regions(unit: Compilation) -> Compilation:
    graph, options, plan = unit.graph, unit.options, unit.options.in_place
    outputs, stores = dict(unit.outputs), []
    for group in plan.groups if plan else ():
        stores.append(store_node([outputs.pop(name) for name in group.values()]))
    selection = Selection([*outputs.values(), *(x for store in stores for x in store.outputs)])
    use_bfloat16(selection)
    fuse(selection)
    fuse_epilogues(selection)
    join_operands(selection)
    rematerialize(selection)
    if plan:
        make_sparse(selection)
    regions = Regions(graph, selection)
    sparse = leave_unwritten(selection, regions.chains)
    for node in in_running_order(selection):
        if node.op != "Store":
            regions.add(node)
    if plan:
        commit(regions, plan, stores, outputs[plan.loss], sparse)
        # Copies, so that the region with the update has an output.
        copies = {name: regions.assembler.copy(regions.view_of(x)) for name, x in outputs.items()}
        outputs = {name: regions.publish(copy) for name, copy in copies.items()}
    else:
        outputs = {name: regions.export(x) for name, x in outputs.items()}
    views = [x for region in regions.assembler.regions for each in region for x in each.views]
    sizes = [x.size if isinstance(x.size, int) else inf for x in views]
    largest = max(sizes) if sizes and regions.is_one_node else inf
    options = replace(options, threads=threads_for(largest, options.threads))
    unit = replace(unit, outputs=outputs, largest=largest, options=options)
    if plan and options.paging and regions.is_one_node and sum(sizes) <= _REPEAT_UP_TO:
        return _repeating(unit, regions)
    return replace(unit, nodes=regions.nodes(options, {}, None))


def _repeating(unit: Compilation, regions: Regions) -> Compilation:
    """The step's one node, with whole blocks of rows for inputs, and each output for each step."""
    graph = unit.graph
    paging = {**unit.options.paging, **{x.name: "step" for x in unit.outputs.values()}}
    starts = graph.input(STARTS, np.int64, ["steps"])
    (node,) = regions.nodes(unit.options, paging, starts)

    def paged(x: Tensor) -> Tensor:
        if x.name not in paging:
            return x
        return Tensor(graph, x.name, x.dtype, (length_of(x.name, 0), *x.shape[1:]), None)

    inputs, outputs = ({x: paged(x) for x in each} for each in (graph.inputs, node.outputs))
    node = replace(
        node, inputs=[inputs.get(x, x) for x in node.inputs], outputs=[*outputs.values()]
    )
    return replace(
        unit,
        outputs={name: outputs[x] for name, x in unit.outputs.items()},
        nodes=[node],
        parts=[x for x in inputs.values() if x.name in paging],
    )


NATIVE: Pipeline = (lower_to_regions,)
