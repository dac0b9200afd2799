"""A message quotes a bounded part of what it was given."""

import json

import numpy as np
import pytest

from ortdata import OrtDataLoader
from ortdata.data import Container, Dataset, read_sequences

LONG = "9" * 10**5
X = np.zeros((2, 1))
WIDE, NARROW = Container({f"key {n}": X for n in range(300)}), Container(x=X)
ROWS = Dataset.from_arrays(NARROW)


def frames(folder, *contents):
    for number, content in enumerate(contents):
        (folder / f"walk_{number}.json").write_text(json.dumps(content))
    return read_sequences(folder)[:]


FAULTS = {
    "attribute": lambda _: getattr(WIDE, LONG),
    "key": lambda _: WIDE[LONG],
    "concat": lambda _: Container.concat([WIDE, NARROW]),
    "concatenate": lambda _: Dataset.from_arrays(WIDE).concatenate(ROWS)[:],
    "state": lambda _: ROWS.load_state_dict(ROWS.state_dict() | {"pipeline": LONG}),
    "seed": lambda _: ROWS.shuffle(LONG),
    "loader": lambda _: OrtDataLoader(dict(WIDE), X[:1]),
    "hdf5": lambda at: [NARROW.to_hdf5(at / "a.h5"), WIDE.to_hdf5(at / "a.h5", at="end")],
    "frame keys": lambda at: frames(at, {"x": 1}, dict.fromkeys(WIDE, 1)),
    "frame types": lambda at: frames(at, {LONG: 1}, {LONG: "one"}),
    "frame file": lambda at: frames(at, {"x": LONG + ".npy"}),
}


@pytest.mark.parametrize("fault", FAULTS)
def test_the_message_is_a_few_lines(fault, tmp_path):
    with pytest.raises((ValueError, LookupError, AttributeError, FileNotFoundError)) as caught:
        FAULTS[fault](tmp_path)
    assert len(str(caught.value)) < 1000
