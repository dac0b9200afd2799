"""Turns the weights that the page has trained into a model file.

python examples/web/finish.py ~/Downloads/state.safetensors
"""

import argparse

import onnx
from serve import digits, make_trainer

parser = argparse.ArgumentParser(description=__doc__)
parser.add_argument("state", help="the file that the page's link downloads")

trainer, data = make_trainer(), digits()
trainer.load_state(parser.parse_args().state)
onnx.save(trainer.to_onnx(), "digits.onnx")
accuracy = (trainer.predict(data["testX"]).argmax(axis=1) == data["testY"]).mean()
print(f"Wrote digits.onnx. Test accuracy after {trainer.steps} steps: {accuracy:.1%}")
