"""Adds the nodes again on packed tensors, and has each selection read those."""

from collections import Counter
from collections.abc import Collection, Iterator, Sequence
from functools import cache

from ortdata._ir import Kind, Node, Tensor, ancestors, kernel_reads, operands, typical
from ortdata._passes.compaction.attention import Attention
from ortdata._passes.compaction.demand import Demands, Plan
from ortdata._passes.compaction.layouts import PositionLayout
from ortdata._passes.compaction.needs import Need, Packings
from ortdata._passes.compaction.packing import Packing
from ortdata._passes.compaction.positionwise import Positionwise
from ortdata._passes.compaction.selections import Selector
from ortdata._passes.compaction.sharing import first_alike
from ortdata._passes.forward import KEPT, Forward

# Of multiplications. Below it, finding the positions and planning for their count costs more.
WORTH_COMPACTING = 2**24
_LAYERS = Kind.LINEAR | Kind.RECURRENT | Kind.NORMALIZATION | Kind.CONTROL_FLOW


def compact(forward: Forward) -> Forward:
    if not forward.skips_work:
        return forward
    nodes = ancestors(forward.outputs, kernel_reads)
    if sum(map(_multiplications, nodes)) < WORTH_COMPACTING:
        return forward
    early = early_tensors(nodes, forward.weights)
    # Demand stops at a weight, which would get no gradient if it were built again.
    leaves = {x.node for x in forward.weights}
    nodes = [node for node in nodes if node not in leaves]
    _Rewriter(paying_demands(nodes, forward.outputs, early), early).run()
    return forward


def paying_demands(
    nodes: Sequence[Node], outputs: Sequence[Tensor], early: Collection[Tensor]
) -> Demands:
    """The demands of those selections that save enough."""
    passed_over = set[Node]()
    while idle := _idle_selections(demands := Demands(nodes, outputs, early, passed_over)):
        passed_over |= idle
    return demands


def _multiplications(node: Node) -> int:
    if node.op != "Gemm" or any(x.known_shape is None for x in (node.inputs[0], node.output)):
        return 0
    return typical(node.inputs[0].size) * typical(node.output.shape[1])


def early_tensors(nodes: Sequence[Node], weights: Collection[Tensor]) -> set[Tensor]:
    """The tensors that follow from the batch by cheap nodes, such as its masks."""
    state = {x for node in ancestors(weights, operands) for x in operands(node)} | set(weights)
    early = {x for node in nodes for x in kernel_reads(node) if x.node is None} - state
    for node in nodes:
        is_cheap = node.operator.kind not in _LAYERS and not (node.domain or node.captures)
        if is_cheap and early.issuperset(kernel_reads(node)) and state.isdisjoint(node.outputs):
            early.update(node.outputs)
    return early


def packings_for(demands: Demands) -> Packings:
    attentions = (p.how for p in demands.plans.values() if isinstance(p.how, Attention))
    return Packings([each for each in attentions if each.steps == each.keys])


def _idle_selections(demands: Demands) -> set[Node]:
    """Those behind which there is too little work to save."""
    work = Counter[object]()
    for node, plan in demands.plans.items():
        for positions in plan.need.sets if plan.need else ():
            work[positions] += _multiplications(node)
    found = {node: p for node, p in demands.plans.items() if isinstance(p.how, Selector)}
    # A selection that leads to another saves what that one does.
    for plan in reversed(found.values()):
        assert isinstance(plan.how, Selector)
        for positions in need.sets if (need := plan.need or plan.rows) else ():
            work[positions] += sum(work[each] for each in plan.how.need.sets)
    return {
        node
        for node, plan in found.items()
        if isinstance(plan.how, Selector)
        and sum(work[each] for each in plan.how.need.sets) < WORTH_COMPACTING
    }


class _Rewriter:
    def __init__(self, demands: Demands, early: Collection[Tensor]) -> None:
        self._demands, self._early = demands, early
        self._packings = packings_for(demands)
        self._packed: dict[Tensor, tuple[Tensor, Packing]] = {}
        self._packing = cache(self._choose_packing)

    def run(self) -> None:
        for node, plan in reversed(self._demands.plans.items()):
            with node.graph.within(node.source, node.order):
                self._rewrite(node, plan)

    def _rewrite(self, node: Node, plan: Plan) -> None:
        how = plan.how
        if plan.need is None:
            assert isinstance(how, Selector)
            if (found := self._packed.get(x := how.operand)) is not None:
                dense = found[1].unpacked(found[0], how.layout, x.shape)
                node.graph.rewire(node, lambda each: dense if each is x else each)
            return
        packing = self._packing(plan.need)
        if isinstance(how, Positionwise):
            results = how.build(*(self._pack(*each, packing) for each in how.operands))
        elif isinstance(how, Attention):
            keys = self._keys(how, plan.keys)
            pairs = zip(how.operands(), (packing, keys, keys), strict=True)
            q, k, v = (self._pack(*each, to) for each, to in pairs)
            results = [how.build(q, k, v, packing, keys)]
        else:
            assert how.numbers is not None
            # The operand's positions, listed as the output's are. They need not ascend.
            moved = Packing(how.numbers.op("Gather", packing.index), self._packing(how.need).rows)
            y, demand = self._pack(how.operand, how.layout, moved), self._demands.of[node.output]
            assert demand is not None
            results = [y.reshape([packing.count, *demand.layout.features])]
        self._packed |= {x: (y, packing) for x, y in zip(node.outputs, results, strict=False)}

    def _pack(self, x: Tensor, layout: PositionLayout, packing: Packing) -> Tensor:
        if x in self._packed:
            packed, source = self._packed[x]
            return packing.taken_from(source, packed)
        return packing.packed(x, layout)

    def _keys(self, attention: Attention, need: Need | None) -> Packing:
        """Each row lists its own keys, shared or not."""
        if need is not None:
            return self._packings.packing(need)
        return Packing.of_all(attention.node.graph, attention.rows * attention.keys)

    def _choose_packing(self, need: Need) -> Packing:
        if (inputs := self._row_inputs(need)) is None:
            return self._packings.packing(need)
        mask = self._packings.mask(need)
        with mask.graph.within(None, order=0):
            every = Packing.of_all(mask.graph, need.size)
            by_position = [every.packed(*each) for each in inputs]
            source = first_alike(mask, by_position, self._packings.attentions(need.size))
        return self._packings.packing(need, source)

    def _row_inputs(self, need: Need) -> list[tuple[Tensor, PositionLayout]] | None:
        """All that makes rows differ at these positions, or None if they can share none."""
        plans = {node: plan for node, plan in self._demands.plans.items() if plan.need == need}
        attentions = [plan.how for plan in plans.values() if isinstance(plan.how, Attention)]
        if not attentions or attentions[0].rows == 1:
            return None
        steps, inputs = attentions[0].steps, dict[tuple[Tensor, PositionLayout], None]()
        for plan in plans.values():
            if isinstance(how := plan.how, Selector):
                return None
            if isinstance(how, Attention) and not _may_be_causal(how, plan, need):
                return None
            for x, layout in _operands(how):
                if x.node not in plans and _varies_by_row(layout, steps):
                    if not (x in self._early or x.made_by(KEPT)) or x in self._packed:
                        return None
                    inputs[x, layout] = None
        is_uniform = all(each.steps == steps for each in self._packings.attentions(need.size))
        return list(inputs) if is_uniform else None


def _operands(how: Positionwise | Attention) -> Iterator[tuple[Tensor, PositionLayout]]:
    return iter(how.operands() if isinstance(how, Attention) else how.operands)


def _may_be_causal(attention: Attention, plan: Plan, need: Need) -> bool:
    # Dropout differs from row to row.
    is_all_mask = attention.masks == (attention.tables.bias,) and attention.tables.key_words is None
    return plan.keys == need and is_all_mask and attention.mask.shape[2] != 1


def _varies_by_row(layout: PositionLayout, steps: object) -> bool:
    return [each for each in layout.factors if each.stride is not None] != [(steps, 1)]
