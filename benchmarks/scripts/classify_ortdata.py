import sys

import pandas as pd

from ortdata import OrtTextClassifier

data, out = sys.argv[1:]
train, test = (pd.read_csv(f"{data}/{name}.csv") for name in ("train", "test"))
classifier = OrtTextClassifier(f"{data}/onnx").fit(train.text, train.label)
classifier.save(out)
print(classifier.score(test.text, test.label))
