"""The code of docs/pretrained.md, and tiny stand-ins for the models and the data that it names."""

import re
from pathlib import Path

import pandas as pd

from tests.folders import chats
from tests.pretrained import encoders, vision

PAGE = Path(__file__).parents[2] / "docs" / "pretrained.md"


def blocks(word):
    found = re.findall(
        r"^```\w[^\n]*\n(.*?)^```$", PAGE.read_text("utf-8"), re.MULTILINE | re.DOTALL
    )
    return [block for block in found if word in block]


def write_inputs(folder):
    """A folder that has a model's id for its path takes that model's place."""
    minilm = encoders.write_folder(folder / "Xenova" / "all-MiniLM-L6-v2")
    (minilm / "onnx").mkdir()
    (minilm / "model.onnx").rename(minilm / "onnx" / "model.onnx")
    texts, labels = encoders.texts(24)
    pd.DataFrame({"text": texts, "label": labels}).to_csv(folder / "reviews.csv", index=False)
    faq = pd.DataFrame(encoders.pairs(24), columns=["question", "answer"])
    faq.to_csv(folder / "faq.csv", index=False)
    chats.write_folder(folder / "smollm")
    dialogues = pd.DataFrame({"messages": [chats.chat(*pair) for pair in encoders.pairs(4)]})
    dialogues.to_json(folder / "chats.jsonl", orient="records", lines=True)
    vision.write_folder(folder / "resnet")
    vision.write_photos(folder / "photos", 18)


def write_jobs(folder):
    """The program of each of the four jobs, which runs in the folder."""
    write_inputs(folder)
    programs = blocks(").fit(")
    assert [len([*filter(None, each.splitlines())]) <= 5 for each in programs] == [True] * 4
    return programs
