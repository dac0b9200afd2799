"""Low-rank adapters: where they attach, and the forms in which they are saved and loaded."""

from ortdata._passes.adapters.exporting import merged, runtime_arrays, with_adapter_inputs
from ortdata._passes.adapters.loading import from_peft, from_runtime
from ortdata._passes.adapters.lora import Adaptation, LoRA, attach
from ortdata._passes.adapters.peft import peft_files
from ortdata._passes.adapters.sites import packed_weights
