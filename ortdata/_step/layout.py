"""How the weights that change, and the optimizer's state, are grouped into the step's inputs."""

from collections import defaultdict
from collections.abc import Collection, Iterator, Mapping, Sequence
from dataclasses import dataclass, field, replace
from itertools import accumulate
from math import prod
from typing import Any

import numpy as np

from ortdata._ir import Tensor
from ortdata.optim import Cohort, UpdatePlan

# Below this many elements, running the optimizer's nodes costs more than copying the tensor.
_PACK_BELOW = 8192
# What the slots of loss scaling belong to, in place of a weight.
LOSS_GROUP = "ortdata:loss"


@dataclass(frozen=True)
class Group:
    """Weights, end to end in one array."""

    name: str
    dtype: np.dtype
    members: dict[str, tuple[int, ...]]
    shape: tuple[int, ...]
    # The optimizer's arrays that go with it, with the value that they start at.
    slots: dict[str, float] = field(default_factory=dict)
    cohort: Cohort = field(default_factory=Cohort)
    # What stands for a member in the keys of its slots, where those would be a user's names.
    stems: dict[str, str] = field(default_factory=dict)

    def key(self, member: str, slot: str | None) -> str:
        """The name under which a weight, or one of its slots, is read and stored."""
        return member if slot is None else slot_name(self.stems.get(member, member), slot)

    @property
    def sizes(self) -> list[int]:
        return [prod(shape) for shape in self.members.values()]

    @property
    def rows(self) -> int:
        """The length of the first axis of a weight that is alone in its array."""
        (shape, *others) = self.members.values()
        return shape[0] if shape and shape[0] and not others else 1

    def views(self, packed: np.ndarray) -> dict[str, np.ndarray]:
        parts = np.split(packed.reshape(-1), list(accumulate(self.sizes[:-1])))
        pairs = zip(self.members.items(), parts, strict=True)
        return {name: part.reshape(shape) for (name, shape), part in pairs}

    def unpack(self, packed: Tensor) -> dict[str, Tensor]:
        """Each member as a leaf, which no rewrite looks through, so that it gets its gradient."""
        parts = [packed] if len(self.members) == 1 else packed.split(1, self.sizes)
        pairs = zip(self.members.items(), parts, strict=True)
        return {name: part.reshape(shape).detach() for (name, shape), part in pairs}

    def pack(self, tensors: Mapping[str, Tensor]) -> Tensor:
        if len(self.members) == 1:
            return tensors[next(iter(self.members))].reshape(self.shape)
        parts = [tensors[name].reshape([1, -1]) for name in self.members]
        return parts[0].graph.concat(parts, 1)


@dataclass(frozen=True)
class StateLayout:
    """The arrays of the state: trained weights with their slots, statistics, and the loss scale."""

    trained: list[Group]
    statistics: list[Group]
    # The scalars of loss scaling, with the value that they start at.
    scaling: dict[str, float] = field(default_factory=dict)

    @classmethod
    def of(
        cls,
        weights: Mapping[str, np.ndarray],
        trainable: Sequence[str],
        statistics: Sequence[str],
        plan: UpdatePlan,
        *,
        packed: bool = True,
        inputs: Collection[str] = (),
    ) -> "StateLayout":
        """Packed, each group is one row. Else each weight is as it is."""
        trained = []
        for cohort in dict.fromkeys(plan.cohorts[name] for name in trainable):
            members = {name: weights[name] for name in trainable if plan.cohorts[name] == cohort}
            below = 0 if plan.is_by_row(cohort) else _PACK_BELOW
            groups = _groups(members, f"ortdata:{cohort.prefix}packed", packed, below)
            trained += [replace(each, slots=plan.slots(cohort), cohort=cohort) for each in groups]
        running = {name: weights[name] for name in statistics}
        stored = _groups(running, "ortdata:statistics", packed)
        taken = {*weights, *inputs}
        trained, stored = ([_apart(g, taken, packed) for g in each] for each in (trained, stored))
        return cls(trained, stored)

    @property
    def slots(self) -> dict[str, float]:
        """Every slot that some group has."""
        return {slot: start for group in self.trained for slot, start in group.slots.items()}

    def initial_slots(self) -> dict[str, Any]:
        """The value that each slot starts at, by its key."""
        return {
            group.key(member, slot): group.slots[slot]
            for _, group, slot in self.entries()
            if slot is not None
            for member in group.members
        }

    def views(self, arrays: Mapping[str, np.ndarray], *, slots: bool) -> dict[str, np.ndarray]:
        """Each weight in the state's arrays by its name, and if asked, each slot by its key."""
        return {
            group.key(member, slot): view
            for name, group, slot in self.entries()
            if slots or slot is None
            for member, view in group.views(arrays[name]).items()
        }

    @property
    def dtype(self) -> np.dtype:
        """The widest type among the trained weights."""
        return np.result_type(*(group.dtype for group in self.trained))

    def entries(self) -> Iterator[tuple[str, Group, str | None]]:
        """Each array of state: its input's name, its group, and its slot if it is not weights."""
        for group in (*self.trained, *self.statistics):
            yield group.name, group, None
        for group in self.trained:
            for slot in group.slots:
                yield slot_name(group.name, slot), group, slot
        loss = Group(LOSS_GROUP, np.dtype(np.float32), {LOSS_GROUP: ()}, (), self.scaling)
        for slot in self.scaling:
            yield slot_name(LOSS_GROUP, slot), loss, slot


def slot_name(weight: str, slot: str | None) -> str:
    return weight if slot is None else f"{weight}:{slot}"


def next_name(name: str) -> str:
    return f"{name}:next"


def _apart(group: Group, taken: set[str], packed: bool) -> Group:
    """The group, with no name of ours among the model's own."""
    slots = [slot_name("", slot) for slot in group.slots]
    stems = {member: _stem(member, slots, taken) for member in group.members}
    name = stems.get(group.name, group.name)
    # In a step that we run, other values have such names.
    name = f"'{name}" if packed and name in group.members and name.startswith("ortdata:") else name
    name = _stem(name, [next_name(ending) for ending in ("", *slots)] + slots, taken)
    return replace(group, name=name, stems={k: stem for k, stem in stems.items() if stem != k})


def _stem(name: str, endings: list[str], taken: set[str]) -> str:
    """The name, after as many marks as it takes for no ending to make it one that is taken."""
    stem = name
    while (stem != name and stem in taken) or any(stem + each in taken for each in endings):
        stem = f"'{stem}"
    return stem


def _groups(
    weights: Mapping[str, np.ndarray], label: str, packed: bool, below: int = _PACK_BELOW
) -> list[Group]:
    if not packed:
        return [Group(name, w.dtype, {name: w.shape}, w.shape) for name, w in weights.items()]
    together: dict[str, list[str]] = defaultdict(list)
    for name, weight in weights.items():
        together[f"{label}:{weight.dtype}" if weight.size < below else name].append(name)
    return [
        Group(
            name if len(members) > 1 else members[0],
            weights[members[0]].dtype,
            {member: weights[member].shape for member in members},
            (1, sum(weights[member].size for member in members)),
        )
        for name, members in together.items()
    ]
