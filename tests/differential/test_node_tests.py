from collections import defaultdict

import onnx
import pytest

from docs.generate import NODE_TESTS
from tests.differential.node_tests import CRASHED, REFUSED, RIGHT, WRONG, trainable_tests, verdict


@pytest.mark.slow
@pytest.mark.parametrize("kernels", ["standard", "native"])
def test_onnxs_own_node_tests_are_right_or_refused(kernels):
    found = defaultdict(dict)
    for test in trainable_tests():
        result, reason = verdict(test, kernels)
        found[result][test.name] = reason
    assert found[WRONG] | found[CRASHED] == {}
    assert len(found[REFUSED]) <= 50, list(found[REFUSED])
    if kernels == "native" and onnx.__version__.startswith(NODE_TESTS.version):
        assert (len(found[RIGHT]), len(found[REFUSED])) == (NODE_TESTS.right, NODE_TESTS.refused)
