from graphlib import CycleError

import pytest

from ortdata._backends import serialize
from ortdata._ir import Graph, computing, in_order, rewrite


def operators(y):
    return [node.op_type for node in serialize({"y": y}).model.graph.node]


def test_a_replacement_serves_every_reader_until_it_is_reverted():
    graph = Graph()
    y = graph.input("x", "float32", [3]).exp().sqrt()
    with graph.reverting():
        assert rewrite(computing([y]), lambda n: [n.inputs[0].log()] if n.op == "Exp" else None)
        assert operators(y) == ["Log", "Sqrt"]
    assert operators(y) == ["Exp", "Sqrt"]


def test_a_rule_that_builds_the_same_node_changes_nothing():
    y = Graph().input("x", "float32", [3]).exp()
    assert not rewrite([y.node], lambda node: [node.inputs[0].exp()])
    assert operators(y) == ["Exp"]


def test_the_order_is_kept_but_for_what_is_needed_first():
    needs = {"a": "", "b": "d", "c": "a", "d": "e", "e": ""}
    assert in_order("abc", needs.get) == list("aedbc")
    with pytest.raises(CycleError):
        in_order("b", (needs | {"e": "b"}).get)
