"""Trains a digit classifier in the browser, on the stock onnxruntime-web.

    npm install --prefix examples/web
    python examples/web/serve.py

This program only writes the step and the data, and serves files. The page does the training.
"""

import json
import tempfile
from functools import partial
from http.server import SimpleHTTPRequestHandler, ThreadingHTTPServer
from pathlib import Path

import numpy as np
from sklearn.datasets import load_digits
from sklearn.model_selection import train_test_split

from ortdata import Trainer, layers, optim

HERE = Path(__file__).parent


def make_trainer() -> Trainer:
    stack = [layers.Linear(64), layers.ReLU(), layers.Dropout(0.1), layers.Linear(10)]
    optimizer = optim.Adam(optim.Cosine(0.02, steps=20 * 45))
    return Trainer(layers.sequential(stack, 64, seed=0), "cross_entropy", optimizer, seed=0)


def digits() -> dict[str, np.ndarray]:
    """The UCI handwritten digits (Alpaydin and Kaynak, 1998), as scikit-learn ships them."""
    X, y = load_digits(return_X_y=True)
    parts = train_test_split((X / 16).astype(np.float32), y, test_size=0.2, random_state=0)
    return dict(zip(["X", "testX", "y", "testY"], parts, strict=True))


class Handler(SimpleHTTPRequestHandler):
    def end_headers(self) -> None:
        # The next run of this program may serve other files at the same addresses.
        self.send_header("Cache-Control", "no-store")
        super().end_headers()


def make_server(folder: Path, port: int) -> ThreadingHTTPServer:
    """Serves the page, the runtime and the exported step, to this machine alone."""
    runtime = HERE / "node_modules" / "onnxruntime-web" / "dist"
    if not runtime.is_dir():
        raise SystemExit(f"onnxruntime-web is missing. Run: npm install --prefix {HERE}")
    make_trainer().export_step(folder / "model")
    (folder / "digits.json").write_text(json.dumps({k: x.tolist() for k, x in digits().items()}))
    for source in (HERE / "index.html", HERE / "page.js", HERE / "step.js"):
        (folder / source.name).write_bytes(source.read_bytes())
    for source in (runtime / "ort.wasm.min.mjs", *runtime.glob("ort-wasm-simd-threaded.*")):
        (folder / source.name).write_bytes(source.read_bytes())

    return ThreadingHTTPServer(("127.0.0.1", port), partial(Handler, directory=folder))


if __name__ == "__main__":
    with tempfile.TemporaryDirectory() as scratch, make_server(Path(scratch), 8000) as server:
        print("Open http://127.0.0.1:8000/")
        server.serve_forever()
