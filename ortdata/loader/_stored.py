"""A loader's rows as plain values, which every later release must go on reading.

A dense array is stored as itself or as {"file": reference}, and a sparse one as
{"csr": its three dense parts, "shape": its shape, "matrix": whether it is of scipy's older kind}.
"""

from collections.abc import Callable
from typing import Any

import numpy as np

from ortdata.loader._files import open_reference
from ortdata.loader._ingest import Rows, is_sparse

# Gives a reference to a file that holds the array, or None to store the array itself.
Locate = Callable[[np.ndarray], dict[str, Any] | None]


def dense_parts(array: Any) -> tuple[np.ndarray, ...]:
    return (array.data, array.indices, array.indptr) if is_sparse(array) else (array,)


def store_rows(rows: Rows, locate: Locate) -> dict[str, Any]:
    # An autoencoder's X is its y as well, and is stored once.
    distinct = {id(array): array for array in rows.arrays}
    stored = {key: _store(array, locate) for key, array in distinct.items()}
    return {
        "arrays": [stored[id(array)] for array in rows.arrays],
        "keys": rows.keys,
        "has_target": rows.has_target,
        "has_weight": rows.has_weight,
        "target_keys": rows.target_keys,
    }


def restore_rows(stored: dict[str, Any]) -> tuple[Any, Any, Any]:
    """X, y and the weights."""
    arrays = tuple(map(_restore, stored["arrays"]))
    parts = stored["keys"], stored["has_target"], stored["has_weight"], stored.get("target_keys")
    return Rows(arrays, *parts).split(arrays)


def _store(array: Any, locate: Locate) -> Any:
    if is_sparse(array):
        from scipy import sparse

        parts = [_store(part, locate) for part in dense_parts(array)]
        return {"csr": parts, "shape": array.shape, "matrix": isinstance(array, sparse.spmatrix)}
    reference = locate(array) if array.size else None
    # A plain ndarray goes out of band under protocol 5, where an np.memmap is copied whole.
    return np.asarray(array) if reference is None else {"file": reference}


def _restore(stored: Any) -> Any:
    if isinstance(stored, np.ndarray):
        return stored
    if "file" in stored:
        return open_reference(stored["file"])
    from scipy import sparse

    kind = sparse.csr_matrix if stored["matrix"] else sparse.csr_array
    return kind(tuple(map(_restore, stored["csr"])), shape=stored["shape"])
