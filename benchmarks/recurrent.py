"""A whole Adam step on recurrent text classifiers, against torch."""

import numpy as np
import torch

from benchmarks.steps import compare
from ortdata._runtime.threads import default_threads
from tests.exported.torch_oracle import export

VOCABULARY, WIDTH, ROWS, LENGTH = 2000, 128, 32, 64


class Classifier(torch.nn.Module):
    def __init__(self, kind: type[torch.nn.RNNBase], **options: object) -> None:
        super().__init__()
        self.embedding = torch.nn.Embedding(VOCABULARY, WIDTH)
        self.recurrent = kind(WIDTH, WIDTH, batch_first=True, **options)
        self.head = torch.nn.Linear(WIDTH * (1 + self.recurrent.bidirectional), 2)

    def forward(self, tokens: torch.Tensor) -> torch.Tensor:
        return self.head(self.recurrent(self.embedding(tokens))[0].mean(1))


MODELS = {
    "GRU": (lambda: Classifier(torch.nn.GRU), 1.0),
    "Bidirectional LSTM": (lambda: Classifier(torch.nn.LSTM, bidirectional=True), 0.6),
}


def main() -> None:
    rng = np.random.RandomState(0)
    X, y = rng.randint(VOCABULARY, size=(ROWS, LENGTH)), rng.randint(2, size=ROWS)
    for name, (make, target) in MODELS.items():
        for threads in sorted({1, default_threads()}):
            torch.manual_seed(0)
            module = make()
            model = export(module, torch.from_numpy(X), "torchscript", free=(0, 1))
            title = f"{name}, width {WIDTH}, {ROWS} rows of {LENGTH} tokens"
            compare(title, module, model, X, y, steps=5, threads=threads, target=target)


if __name__ == "__main__":
    main()
