"""Runs a graph's outputs on a target."""

from ortdata._backends import NATIVE, CompileOptions, choose_library, serialize
from tests.kernels.engines import InRuntime


def written(outputs, target=NATIVE, **options):
    named = {f"y{index}": y for index, y in enumerate(outputs)}
    # With this grain, even the smallest work is shared between the threads.
    return serialize(named, target, CompileOptions(grain=1, **options)).model


def run(outputs, feeds, target=NATIVE):
    return InRuntime(choose_library("native")).run(written(outputs, target), feeds)


def kernels_in(model):
    """The first word of each line of each region's program."""
    programs = (
        node.attribute[0].s.decode() for node in model.graph.node if node.op_type == "Region"
    )
    return {line.split()[0] for program in programs for line in program.splitlines()}
