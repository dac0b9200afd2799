import json
import sys
from pathlib import Path

from ortdata import OrtChatModel

data, out = sys.argv[1:]
train, test = (json.loads(Path(data, f"{name}.json").read_bytes()) for name in ("train", "test"))
model = OrtChatModel(f"{data}/onnx").fit(train)
model.save(out)
print(model.score(test))
