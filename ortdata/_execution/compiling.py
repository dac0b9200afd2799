"""Chooses the target that a graph is compiled for."""

from ortdata._backends import NATIVE, STANDARD_CPU, Library, Options, Serialized, serialize
from ortdata._execution.device.compiling import compiled_for_device
from ortdata._execution.state import State
from ortdata._runtime import Device
from ortdata._step import Built, Signature, next_name

_EMBED_UP_TO = 256 * 1024


def compiled(
    built: Built,
    signature: Signature,
    state: State,
    device: Device,
    library: Library | None,
    threads: int,
) -> Serialized:
    if device.has_own_memory:
        return compiled_for_device(built.outputs, device, library, _EMBED_UP_TO)
    if library is None:
        target, options = STANDARD_CPU, Options(threads)
    else:
        updates = all(next_name(name) in built.outputs for name in state.sides[0])
        target = NATIVE
        options = Options(
            threads,
            in_place=state.update if updates else None,
            paging=_paging(built, signature, state) if updates else {},
            has_bfloat16=library.has_bfloat16,
        )
    return serialize(built.outputs, target, options, embed_up_to=_EMBED_UP_TO)


def _paging(built: Built, signature: Signature, state: State) -> dict[str, str]:
    """A step's inputs are the batch, the state, and the scalars of that step."""
    if not signature or any(0 in field.shape for field in signature):
        return {}
    graph = next(iter(built.outputs.values())).graph
    scalars = {x.name: "step" for x in graph.inputs if x.name not in state.sides[0]}
    return scalars | {field.name: "rows" for field in signature}
