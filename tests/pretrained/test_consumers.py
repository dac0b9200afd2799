"""Tuned folders of MiniLM give the estimator's numbers in the manual's code for each consumer."""

import json
import os
import subprocess
import sys
from types import SimpleNamespace

import numpy as np
import pytest
from scipy.special import softmax

import ortdata
from ortdata._folders import Folder
from ortdata._pretrained.tokens import Tokens
from tests.pretrained import manual
from tests.pretrained.encoders import pairs, served, texts, write_folder

pytestmark = [pytest.mark.slow, pytest.mark.filterwarnings("ignore:.*were cut")]

MINILM = "Xenova/all-MiniLM-L6-v2"
# The base's tokenizer.json would cut the last one at 128 tokens.
X = ["The team scored a goal.", "Crème brûlée, or 寿司?", "soup and a song " * 50]
# sentence-transformers' ONNX back end runs on optimum, which needs these older releases.
OLDER = [
    *("optimum==2.1.0", "optimum-onnx==0.1.0", "sentence-transformers==5.2.0"),
    *("transformers==4.57.6", "huggingface-hub==0.36.0", "tokenizers==0.22.1"),
    # In place of the benchmarks' newer one, which it would import.
    *("datasets==3.6.0", "dill==0.3.8", "multiprocess==0.70.16", "xxhash"),
]
AROUND_SENTENCE_TRANSFORMERS = """
import json, sys

# It is optional, and this environment's needs the newer releases.
sys.modules["peft"] = None
texts = json.load(sys.stdin)
MANUAL
try:
    refusal = str(SentenceTransformer("search"))
except OSError as error:
    refusal = f"OSError: {error}"

from optimum.onnxruntime import ORTModelForSequenceClassification
from transformers import AutoTokenizer

model = ORTModelForSequenceClassification.from_pretrained("sentiment")
tokenizer = AutoTokenizer.from_pretrained("sentiment")
logits = model(**tokenizer(texts, padding=True, truncation=True, return_tensors="np")).logits
print(json.dumps([logits.tolist(), model.config.label2id, embeddings.tolist(), refusal]))
"""
AROUND_TRANSFORMERS_JS = """
import { readFileSync } from "node:fs";

const texts = JSON.parse(readFileSync(0, "utf8"));
MANUAL
console.log(JSON.stringify([await classify(texts, { top_k: null }), embeddings.tolist()]));
"""


def run(*command, **variables):
    options = {"capture_output": True, "encoding": "utf-8", "env": os.environ | variables}
    done = subprocess.run(command, input=json.dumps(X), **options)
    assert done.returncode == 0, done.stdout + done.stderr
    return done.stdout.rstrip().rpartition("\n")[2]


@pytest.fixture(scope="module")
def tuned(tmp_path_factory):
    """Where the two folders lie, and what their estimators give."""
    folder = tmp_path_factory.mktemp("tuned")
    classifier = ortdata.OrtTextClassifier(MINILM, epochs=1, threads=1).fit(*texts(32))
    classifier.save(folder / "sentiment")
    embedder = ortdata.OrtTextEmbedder(MINILM, epochs=2, threads=1)
    untuned = embedder.transform(X)
    embedder.fit(pairs(16)).save(folder / "search")
    embeddings = embedder.transform(X)
    assert abs(embeddings - untuned).max() > 5e-3
    return SimpleNamespace(folder=folder, shares=classifier.predict_proba(X), embeddings=embeddings)


def test_onnx_runtime_with_tokenizers(tuned):
    logits = served(tuned.folder / "sentiment", X, "onnx/model.onnx")[0]
    np.testing.assert_allclose(softmax(logits, 1), tuned.shares, atol=1e-5)


def test_fastembed(tuned, monkeypatch):
    monkeypatch.chdir(tuned.folder)
    exec(*manual.blocks("from fastembed"), names := {"texts": X})
    np.testing.assert_allclose(names["embeddings"], tuned.embeddings, atol=1e-5)


def test_optimum_and_sentence_transformers(tuned, tmp_path, monkeypatch):
    monkeypatch.chdir(tuned.folder)
    install = ["install", "--quiet", "--no-deps", "--no-compile", "--target", tmp_path]
    run(sys.executable, "-m", "pip", *install, *OLDER)
    program = AROUND_SENTENCE_TRANSFORMERS.replace("MANUAL", *manual.blocks("SentenceTransformer"))
    printed = run(sys.executable, "-c", program, PYTHONPATH=str(tmp_path))
    logits, labels, embeddings, refusal = json.loads(printed)
    np.testing.assert_allclose(softmax(logits, 1), tuned.shares, atol=1e-5)
    assert labels == {"food": 0, "music": 1, "sport": 2}
    np.testing.assert_allclose(embeddings, tuned.embeddings, atol=1e-5)
    # Its default back end finds no weights, and so cannot serve the untuned ones.
    assert refusal.startswith("OSError: Error no file named")


def test_transformers_js(tuned, monkeypatch):
    monkeypatch.chdir(tuned.folder)
    # onnxruntime-node's install script only adds the libraries for CUDA.
    run("npm", "install", "--ignore-scripts", "--prefix", ".", "@huggingface/transformers@3.8.1")
    program = AROUND_TRANSFORMERS_JS.replace("MANUAL", *manual.blocks("@huggingface/transformers"))
    ranked, embeddings = json.loads(run("node", "--input-type=module", "--eval", program))
    scores = [[x["score"] for x in sorted(row, key=lambda x: x["label"])] for row in ranked]
    np.testing.assert_allclose(scores, tuned.shares, atol=1e-5)
    np.testing.assert_allclose(embeddings, tuned.embeddings, atol=1e-5)


@pytest.mark.parametrize(
    "name",
    ["google-bert/bert-base-cased", "FacebookAI/roberta-base", "FacebookAI/xlm-roberta-base"],
)
def test_the_models_inputs_are_transformers_own(name):
    from huggingface_hub import snapshot_download
    from transformers import AutoTokenizer

    path = snapshot_download(name, allow_patterns=["config.json", "tokenizer*.json"])
    ours, theirs = (
        Tokens(Folder.around(f"{path}/model.onnx"), None),
        AutoTokenizer.from_pretrained(path),
    )
    hard = [*X, "  two  spaces\tand\na line ", "[SEP] </s> <mask> 🙂 ﬁ", "long " * 600]
    for columns in ([hard], [hard, hard[::-1]], [hard, hard]):
        wanted = theirs(*columns, padding=True, truncation=True, return_tensors="np")
        found = ours.feed(ours.encode([*zip(*columns, strict=True)]), wanted.keys())
        assert found["input_ids"].shape == (6, 512)
        np.testing.assert_equal(found, dict(wanted))


@pytest.mark.parametrize(
    "architecture",
    ["RobertaForSequenceClassification", "DistilBertForSequenceClassification", "BertForMaskedLM"],
)
def test_transformers_own_heads_are_used_or_replaced(architecture, tmp_path):
    import torch
    import transformers

    torch.manual_seed(0)
    kind, labels = getattr(transformers, architecture), {0: "yes", 1: "no"}
    sizes = {"hidden_size": 16, "num_attention_heads": 2, "num_hidden_layers": 1}
    config = kind.config_class(vocab_size=20, pad_token_id=1, initializer_range=0.3, **sizes)
    theirs, folder = kind(config).eval(), write_folder(tmp_path / "base", id2label=labels)
    (rows, y), names = texts(48), ["input_ids", "attention_mask"]
    tokens = Tokens(Folder.around(folder / "model.onnx"), None)
    feeds = tokens.feed(tokens.encode([(text,) for text in rows]), names)
    inputs = tuple(torch.tensor(feeds[name]) for name in names)
    ports = {"input_names": names, "output_names": ["logits"]}
    axes = {name: {0: "rows", 1: "steps"} for name in names}
    torch.onnx.export(
        theirs, inputs, folder / "model.onnx", dynamic_axes=axes, dynamo=False, **ports
    )
    ours = ortdata.OrtTextClassifier(folder, learning_rate=3e-3, epochs=20, threads=1)
    if "Sequence" in architecture:
        wanted = theirs(*inputs).logits.softmax(1).flip(1).detach()
        np.testing.assert_allclose(ours.predict_proba(rows), wanted, atol=1e-5)
    ours.fit(rows, y).save(tmp_path / "tuned")
    assert ours.score(rows, y) > 0.9
    logits = served(tmp_path / "tuned", rows)[0]
    np.testing.assert_allclose(softmax(logits, 1), ours.predict_proba(rows), atol=1e-4)
