import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from tests.autodiff.rules.running import Traced

RNG = np.random.RandomState(0)
TABLE = RNG.normal(size=(300, 48)).astype(np.float32)
# Nearly every index repeats, so that threads would meet.
IDS = RNG.randint(-3, 3, 6000, dtype=np.int64)
ROWS = RNG.normal(size=(6000, 48)).astype(np.float32)


def summed_in_order(start):
    total = start.copy()
    np.add.at(total, IDS, ROWS)
    return total


@pytest.mark.parametrize(("op", "ids"), [("Gather", IDS), ("GatherND", IDS[:, None])])
def test_repeated_indices_give_the_same_bits_on_several_threads(op, ids):
    traced = Traced(f"y = {op}(table, ids)", table=TABLE, ids=ids, threads=4)
    wanted = summed_in_order(np.zeros_like(TABLE))
    for _ in range(10):
        np.testing.assert_array_equal(traced.gradients(ROWS)[0], wanted)


def test_scatter_nd_loses_no_update_on_several_threads():
    nodes = 'y = ScatterND<reduction="add">(table, ids, rows)'
    traced = Traced(nodes, table=TABLE, ids=IDS[:, None], rows=ROWS, threads=4)
    for _ in range(10):
        np.testing.assert_array_equal(traced.value(), summed_in_order(TABLE))


BOUNDS = st.integers(-7, 8)
SLICES = st.builds(slice, BOUNDS, BOUNDS, st.sampled_from([1, 1, 2, -1])).filter(
    lambda part: len(range(7)[part])
)


@settings(max_examples=40, deadline=None)
@given(st.tuples(SLICES, SLICES), st.booleans(), st.booleans())
def test_slices_send_their_gradients_back_to_their_places(parts, dynamic_shapes, fed):
    x = np.arange(14, dtype=np.float32).reshape(2, 7)
    places = np.concatenate([np.arange(7)[part] for part in parts])
    bounds = {
        f"{name}{k}": (np.array if fed else list)([getattr(part, name)])
        for k, part in enumerate(parts)
        for name in ("start", "stop", "step")
    }
    nodes = " ".join(f"part{k} = Slice(x, start{k}, stop{k}, axes, step{k})" for k in range(2))
    nodes += " y = Concat<axis=1>(part0, part1)"
    traced = Traced(nodes, x=x, axes=[1], dynamic_shapes=dynamic_shapes, **bounds)
    upstream, wanted = x[:, places] + 1, np.zeros_like(x)
    np.add.at(wanted.T, places, upstream.T)
    np.testing.assert_array_equal(traced.gradients(upstream)[0], wanted)


@pytest.mark.parametrize("order", ["a, b, c", "c, b, a", "a, c, b"])
def test_gradients_of_neighbouring_parts_are_joined(order):
    first, second, third = order.split(", ")
    nodes = f"""{first} = Gather(x, i{first}) {second} = Gather(x, i{second})
        {third} = Gather(x, i{third}) p = Mul(a, b) y = Sub(p, c)"""
    x = TABLE[:3]
    traced = Traced(nodes, x=x, ia=0, ib=1, ic=-1)
    np.testing.assert_array_equal(traced.gradients(np.ones(48, "f"))[0], [x[1], x[0], [-1] * 48])
    assert "Pad" not in traced.operators[1]


@given(st.data(), st.lists(st.integers(1, 3), min_size=2, max_size=4), st.booleans())
def test_a_part_is_picked_from_a_transposed_and_reshaped_tensor(data, shape, dynamic_shapes):
    x = np.arange(np.prod(shape), dtype=np.float32).reshape(shape)
    order = data.draw(st.permutations(range(x.ndim)))
    moved = x.transpose(order)
    view = data.draw(st.sampled_from([moved, moved[None], moved.reshape(-1, moved.shape[-1])]))
    axis = data.draw(st.integers(-view.ndim, view.ndim - 1))
    index = data.draw(st.integers(-view.shape[axis], view.shape[axis] - 1))
    reshape = "Identity(t)" if view is moved else "Reshape(t, dims)"
    nodes = f"t = Transpose<perm={order}>(x) v = {reshape} y = Gather<axis={axis}>(v, index)"
    traced = Traced(nodes, x=x, dims=view.shape, index=index, dynamic_shapes=dynamic_shapes)
    wanted = view.take(index, axis)
    np.testing.assert_array_equal(traced.value(), wanted, strict=True)
    (grad,) = traced.gradients(wanted + 1)
    np.testing.assert_array_equal(grad, (x + 1) * np.isin(x, wanted))


@pytest.mark.parametrize("count", [0, 50])
def test_a_large_table_starts_from_zeros_in_every_run(count):
    table, ids, rows = np.tile(TABLE, (5, 1)), IDS[:count], ROWS[:count]
    traced, wanted = Traced("y = Gather(table, ids)", table=table, ids=ids), np.zeros_like(table)
    np.add.at(wanted, ids, rows)
    for _ in range(2):
        np.testing.assert_array_equal(traced.gradients(rows)[0], wanted)


@pytest.mark.parametrize("pair", [(0, 48), (300, 0), (1, -49)])
def test_a_scatter_out_of_range_does_not_wrap_around(pair):
    arrays = {"table": TABLE, "ids": np.array([pair]), "values": ROWS[0, :1]}
    with pytest.raises(Exception, match="out of data bounds"):
        Traced("y = ScatterND(table, ids, values)", **arrays).value()
