import sys

from ortdata import OrtImageClassifier

data, out = sys.argv[1:]
classifier = OrtImageClassifier(f"{data}/onnx").fit(f"{data}/train")
classifier.save(out)
print(classifier.score(f"{data}/test"))
