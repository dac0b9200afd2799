import sys

import pandas as pd

from ortdata import OrtTextEmbedder

data, out = sys.argv[1:]
train, test = (pd.read_csv(f"{data}/{name}.csv") for name in ("train", "test"))
embedder = OrtTextEmbedder(f"{data}/onnx").fit(train)
embedder.save(out)
scores = embedder.transform(test.question) @ embedder.transform(test.answer).T
print(((scores >= scores.diagonal()[:, None]).sum(1) <= 10).mean())
