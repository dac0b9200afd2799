"""From the raw columns of a table to a model that holds its own preprocessing."""

from ortdata.tabular._card import Card, input_ports, load_model, regular, unused_name
from ortdata.tabular._categories import Vocabulary
from ortdata.tabular._network import encoding_part, new_model, trained_part, with_trained_part
from ortdata.tabular._notes import counted, note
from ortdata.tabular._plain import (
    add_decoding,
    fit_classes,
    last_operator,
    loss_of,
    output_width,
    plain_card,
    scored_output,
)
from ortdata.tabular._profile import Moments, profile
from ortdata.tabular._rows import Rows, mapped
from ortdata.tabular._running import Predictor
from ortdata.tabular._target import encode_target, find_classes

__all__: list[str] = []
