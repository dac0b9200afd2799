"""The file's arrays are freed as soon as nothing needs them, and not at some later collection."""

import weakref

from ortdata._ir import collecting_later
from ortdata._onnx.importer import import_model
from tests.importer.files import parse


def test_an_import_leaves_no_cycle_that_holds_the_weights():
    body = '["/a/MatMul"] H = MatMul(X, W) ["/b/MatMul"] Z = MatMul(H, W) Y = MatMul(Z, V)'
    proto = parse(body, W=(3, 3), V=(3, 400))
    proto.producer_name = "pytorch"
    with collecting_later():
        weights = [*map(weakref.ref, import_model(proto).weights.values())]
        assert [each() is None for each in weights] == [True, True]
