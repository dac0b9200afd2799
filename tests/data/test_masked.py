"""The value under a mask is never read as data."""

import numpy as np
import pytest

from ortdata import OrtDataLoader, OrtTableRegressor, Trainer, layers
from ortdata.data import Container, Dataset

MASKED = np.ma.masked_equal([[1.0, -999.0], [3.0, 4.0]], -999.0)


class Variable:
    """Like netCDF's."""

    def __array__(self, dtype=None, copy=None):
        return MASKED

    def __len__(self):
        return 2


FORMS = {
    "array": MASKED,
    "rows": list(MASKED),
    "after a plain row": [[5.0, 6.0], MASKED[0]],
    "nested": [[MASKED[1]], (MASKED[0],)],
    "cells": [list(row) for row in MASKED],
    "integers": list(MASKED.astype(int)),
}
USES = {
    "loader": lambda x, _: OrtDataLoader(x),
    "target": lambda x, _: OrtDataLoader(np.ones(2), {"y": x}),
    "from_arrays": lambda x, _: Dataset.from_arrays({"a": {"x": x}}),
    "map": lambda x, _: Dataset.from_arrays([0]).map(lambda _: x)[0],
    "map to a key": lambda x, _: Dataset.from_arrays([0]).map(lambda _: ({"x": x}, 1)).batch(1)[0],
    "cache": lambda x, folder: Dataset.from_arrays([0]).map(lambda _: x).cache(folder),
    "to_hdf5": lambda x, folder: Container(x=x).to_hdf5(folder / "a.h5"),
    "stack": lambda x, _: Container.stack([{"x": x}] * 2),
    "concat": lambda x, _: Container.concat([{"x": x}] * 2, axis=1),
    "to_random": lambda x, _: Container(x=x).to_random(),
    "step": lambda x, _: Trainer(layers.sequential([layers.Linear(1)], 2)).step(x, [0.0, 0.0]),
}


@pytest.mark.parametrize("use", USES.values(), ids=USES)
def test_masked_values_are_refused(use, tmp_path):
    for form in FORMS.values():
        with pytest.raises(ValueError, match=r"masked values.*filled"):
            use(form, tmp_path)


@pytest.mark.parametrize("use", ["loader", "from_arrays", "map", "to_hdf5"])
def test_an_object_that_reads_as_a_masked_array(use, tmp_path):
    with pytest.raises(ValueError, match="masked values"):
        USES[use](Variable(), tmp_path)


def test_masked_records():
    records = np.ma.array([(1, 2.0)], [("a", int), ("b", float)], mask=[(False, True)])
    with pytest.raises(ValueError, match="1 masked values"):
        Dataset.from_arrays(records)


def test_a_container_keeps_a_mask_where_it_can():
    c = Container(x=MASKED)
    assert c[::-1].expand_dims(0).unstack(2)[1].x.tolist() == [[4.0, None]]
    with pytest.raises(ValueError, match="masked values"):
        Container(x=list(MASKED)).expand_dims(0)


@pytest.mark.filterwarnings("ignore:Warning. converting a masked element")
def test_among_plain_numbers_a_masked_one_is_nan():
    np.testing.assert_equal(OrtDataLoader([[1, np.ma.masked]]).X_np, [[1, np.nan]])


def test_a_mask_that_hides_nothing_is_dropped():
    assert OrtDataLoader([MASKED[1]]).X_np.tolist() == [[3, 4]]
    assert Dataset.from_arrays(MASKED[1:])[:].tolist() == [[3, 4]]


@pytest.mark.parametrize(
    "given",
    [
        (MASKED, [1, 2]),
        (list(MASKED), [1, 2]),
        ({"vector": list(MASKED)}, [1, 2]),
        (MASKED.data, MASKED[0]),
        (MASKED.data, [1, 2], abs(MASKED[0])),
    ],
)
def test_a_table_estimator_refuses_them(given):
    with pytest.raises(ValueError, match="has 1 masked values"):
        OrtTableRegressor(epochs=1).fit(*given)
