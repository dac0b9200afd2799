"""Elements and blocks of them.

An element is an array, a Container or a tuple of those. A block holds several elements in the
same structure, with a *column* at each leaf: one array whose first axis runs over the elements
or, where their shapes differ, a list of arrays.
"""

from collections.abc import Callable, Iterator, Mapping, Sequence
from typing import Any

import numpy as np
import optree

from ortdata._excerpts import shorten
from ortdata.data._container import NAMESPACE, Container, count_rows
from ortdata.loader import unmasked

Tree = Any
Column = np.ndarray | list[Any]


def _is_leaf(node: object) -> bool:
    return type(node) not in (Container, tuple)


def flatten(tree: Tree) -> tuple[list[Any], optree.PyTreeSpec]:
    return optree.tree_flatten(tree, _is_leaf, none_is_leaf=True, namespace=NAMESPACE)


def names(structure: optree.PyTreeSpec) -> list[str]:
    """Each leaf's chain, for messages."""
    return ["/".join(map(str, path)) or "the element" for path in structure.paths()]


def named_leaves(tree: Tree) -> Iterator[tuple[str, Any]]:
    leaves, structure = flatten(tree)
    return zip(names(structure), leaves, strict=True)


def map_leaves(function: Callable[[Any], Any], tree: Tree) -> Tree:
    leaves, structure = flatten(tree)
    return structure.unflatten([function(leaf) for leaf in leaves])


def leaves_like(tree: Tree, structure: optree.PyTreeSpec) -> list[Any]:
    """The leaves in the order of `structure`, which may list the same keys in another order."""
    leaves, own = flatten(tree)
    if own == structure:
        return leaves
    by_path = dict(zip(own.paths(), leaves, strict=True))
    if by_path.keys() != set(structure.paths()):
        raise ValueError(
            f"All elements need the same keys, but one has {shorten(names(structure))} and "
            f"another {shorten(names(own))}."
        )
    return [by_path[path] for path in structure.paths()]


def as_tree(value: Any) -> Tree:
    """What a user gave, with Containers for mappings and arrays for lists and tensors."""
    return tuple(map(as_tree, value)) if isinstance(value, tuple) else _as_branch(value)


def _as_branch(value: Any) -> Tree:
    if type(value) is np.ndarray or isinstance(value, np.generic):
        return value
    if isinstance(value, np.ndarray):
        return unmasked(value, "An array")
    if isinstance(value, Mapping):
        return Container({key: _as_branch(entry) for key, entry in value.items()})
    if isinstance(value, list | tuple):
        return stack_column(value)
    return as_array(value) if hasattr(value, "__array__") else value


def as_array(value: Any) -> np.ndarray:
    return np.asarray(unmasked(np.asanyarray(value), "An array"))


def n_rows(block: Tree) -> int:
    return count_rows(named_leaves(block))


def n_bytes(block: Tree) -> int:
    columns, _ = flatten(block)
    return sum(sum(map(n_bytes, c)) if isinstance(c, list) else c.nbytes for c in columns)


def stack_column(values: Sequence[Any]) -> Column:
    """One array if the values have one shape, and otherwise a list of arrays."""
    unmasked(values, "A list")
    try:
        column = np.array(values)
    except ValueError:
        return [stack_column(v) if isinstance(v, list) else np.array(v) for v in values]
    # A numpy string type would turn a missing value into "nan", and drop trailing null bytes.
    is_text = column.dtype.kind in "US"
    if is_text and not all(isinstance(value, np.ndarray | np.character) for value in values):
        return np.array(values, dtype=object)
    return column


def concat_column(columns: Sequence[Column]) -> Column:
    shapes = {c.shape[1:] if isinstance(c, np.ndarray) else None for c in columns}
    if len(shapes) == 1 and None not in shapes:
        return np.concatenate(columns)
    return [row for column in columns for row in column]


def take_column(column: Column, indices: np.ndarray) -> Column:
    """A copy of these rows."""
    if isinstance(column, list):
        return stack_column([column[index] for index in indices.tolist()])
    # `take` is the faster, but first copies the whole of an array that is not contiguous.
    return column.take(indices, axis=0) if column.flags.c_contiguous else column[indices]


def row_sizes(block: Tree) -> np.ndarray:
    """The length of each element's own first axis, on which its leaves must agree."""
    sizes = {}
    for name, column in named_leaves(block):
        if isinstance(column, np.ndarray) and column.ndim > 1:
            sizes[name] = np.full(len(column), column.shape[1])
        else:
            sizes[name] = np.array([count_rows([(name, row)]) for row in column])
    table = np.stack(list(sizes.values()))
    for element in np.flatnonzero((table != table[0]).any(axis=0))[:1]:
        count_rows((name, column[element]) for name, column in named_leaves(block))
    return table[0]


def stack(elements: Sequence[Tree]) -> Tree:
    return _join(elements, stack_column)


def concat(blocks: Sequence[Tree]) -> Tree:
    return blocks[0] if len(blocks) == 1 else _join(blocks, concat_column)


def take(block: Tree, indices: np.ndarray) -> Tree:
    return map_leaves(lambda column: take_column(column, indices), block)


def gather(groups: np.ndarray, fetch: Callable[[int, np.ndarray], Tree]) -> Tree:
    """One block from a `fetch(group, positions)` for each group. None if any of them gives None."""
    order = np.argsort(groups, kind="stable")
    members = np.split(order, np.flatnonzero(np.diff(groups[order])) + 1)
    blocks = [fetch(int(groups[positions[0]]), positions) for positions in members]
    if any(block is None for block in blocks):
        return None
    return blocks[0] if len(blocks) == 1 else take(concat(blocks), np.argsort(order))


def unstack(block: Tree) -> list[Tree]:
    columns, structure = flatten(block)
    return [structure.unflatten(row) for row in zip(*columns, strict=True)]


def _join(trees: Sequence[Tree], join: Callable[[Sequence[Any]], Column]) -> Tree:
    _, structure = flatten(trees[0])
    rows = [leaves_like(tree, structure) for tree in trees]
    return structure.unflatten([join(values) for values in zip(*rows, strict=True)])
