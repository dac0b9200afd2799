"""Private. How each operator is differentiated. Each module here is a family of operators."""

from importlib import import_module
from pkgutil import iter_modules

from ortdata._autodiff.rules.table import (
    DIFFERENTIABLE,
    LOWERINGS,
    RULES,
    Call,
    Gradients,
    Mode,
    Rule,
    UnsupportedOperatorError,
)

for _family in iter_modules(__path__):
    import_module(f"{__name__}.{_family.name}")

__all__ = [
    "DIFFERENTIABLE",
    "LOWERINGS",
    "RULES",
    "Call",
    "Gradients",
    "Mode",
    "Rule",
    "UnsupportedOperatorError",
]
