import json
import os
import pickle
import shutil
from pathlib import Path

import numpy as np
import onnx
import pytest

from ortdata import LoRA, Trainer, layers, optim
from ortdata._folders import check_destination
from ortdata.training import _saved_folder
from tests.folders.samples import X, config_of, contents, encoder, into_cache, served, write_folder
from tests.models import linear, parse

COPIED = {"config.json", "tokenizer.json", "1_Pooling/config.json", "ortdata.json"}
MODEL = "onnx/model.onnx"
STORED = Path(__file__).parents[1] / "stored"


@pytest.fixture
def base(tmp_path):
    return write_folder(tmp_path / "base")


def tuned(model, **options):
    trainer = Trainer(model, optimizer=optim.Adam(0.05), threads=1, seed=0, **options)
    before = trainer.predict(X)
    for _ in range(3):
        trainer.step(X, np.ones_like(before))
    assert abs(trainer.predict(X) - before).max() > 0.05
    return trainer


def assert_close(found, expected):
    np.testing.assert_allclose(found, expected, atol=1e-5)


@pytest.mark.parametrize("adapter", [None, LoRA(2)])
def test_the_folder_has_the_tuned_model_the_configs_and_no_other_weights(base, adapter, tmp_path):
    before, out = contents(base), tmp_path / "new" / "out"
    (trainer := tuned(base, adapter=adapter)).save_folder(out)
    saved = contents(out)
    assert saved.keys() == COPIED | {MODEL}
    assert all(saved[name] == before[name] for name in COPIED - {"ortdata.json"})
    assert_close(served(out / MODEL)["last_hidden_state"], trainer.predict(X))
    assert_close(Trainer(out).predict(X), trainer.predict(X))
    assert contents(base) == before
    assert not onnx.load(out / MODEL).metadata_props
    assert not trainer.to_onnx().metadata_props


@pytest.mark.parametrize("states", ["last_hidden_state", "output"])
@pytest.mark.parametrize("adapter", [None, LoRA(2)])
def test_a_head_that_served_only_the_loss_is_left_out(states, adapter, tmp_path):
    base = write_folder(tmp_path / "base", encoder(states))
    trainer = tuned(layers.with_head(base, [layers.MeanPool()]), adapter=adapter)
    assert not any("pooler" in name for name in trainer.trainable)
    assert [weight.name for weight in trainer.to_onnx().graph.initializer] == ["table", "dense"]
    trainer.save_folder(out := tmp_path / "out")
    saved, original = onnx.load(out / MODEL).graph, encoder(states).graph
    assert (saved.input, saved.output) == (original.input, original.output)
    found, pooler = served(out / MODEL), onnx.numpy_helper.to_array(original.initializer[2])
    assert_close(found[states].mean(axis=1), trainer.predict(X))
    assert_close(found["pooler_output"], found[states][:, 0] @ pooler)


def test_a_head_on_one_tower_asks_for_no_input_of_the_other(tmp_path):
    ports = "(float[n, 5] a, float[n, 5] b) => (float[n, 2] left, float[n, 2] right)"
    body = "left = MatMul(a, w) right = MatMul(b, v)"
    model = parse(f"m {ports} {{ {body} }}", w=np.ones((5, 2), "f"), v=np.eye(5, 2, dtype="f"))
    headed = layers.with_head(write_folder(tmp_path, model), [layers.Tanh()])
    assert [port.name for port in headed.graph.input] == ["a"]


@pytest.mark.parametrize("name", ["model.onnx", "onnx/net.onnx", "cpu/int4/model_q4.onnx"])
def test_the_model_keeps_its_place_among_the_configs(name, tmp_path):
    base = write_folder(tmp_path / "base", name=name)
    Trainer(base / name).save_folder(tmp_path / "out")
    assert contents(tmp_path / "out").keys() == COPIED | {name}


def test_what_format_1_stored_opens_whole(tmp_path):
    """The checkpoint is of the folder's model under a pooling, after no step."""
    shutil.copytree(STORED / "folder-1", out := tmp_path / "out")
    Trainer.load(STORED / "folder-1.ckpt").save_folder(out)
    assert contents(out).keys() == contents(STORED / "folder-1").keys()
    assert config_of(out) == {"model_type": "bert"}
    assert_close(
        served(out / MODEL)["pooler_output"], served(encoder().SerializeToString())["pooler_output"]
    )
    assert_close(Trainer(STORED / "folder-1").predict(X), Trainer(encoder()).predict(X))


def test_a_new_head_stays_and_never_has_the_old_labels(tmp_path):
    base = write_folder(tmp_path / "base", id2label={0: "cat", 1: "dog"}, num_labels=2)
    trainer = tuned(layers.with_head(base, [layers.MeanPool(), layers.Linear(3)], seed=0))
    trainer.save_folder(out := tmp_path / "out")
    found = served(out / MODEL)
    assert [*found] == ["logits", "last_hidden_state"]
    assert_close(found["logits"], trainer.predict(X))
    assert config_of(out)["id2label"] == {"0": "LABEL_0", "1": "LABEL_1", "2": "LABEL_2"}

    configs = {"config.json": {"problem_type": "x"}, "1_Pooling/config.json": None}
    trainer.save_folder(out, labels=np.array(["a", "é", "<b>"]), configs=configs)
    assert config_of(out) == {
        "model_type": "bert",
        "id2label": {"0": "a", "1": "é", "2": "<b>"},
        "label2id": {"a": 0, "é": 1, "<b>": 2},
        "num_labels": 3,
        "problem_type": "x",
    }
    assert not (out / "1_Pooling").exists()
    for labels in (["a", "b"], ["a", "a", "b"]):
        with pytest.raises(ValueError, match="one for each class of the output 'logits'"):
            trainer.save_folder(out, labels=labels)
    with pytest.raises(ValueError, match=r"configs names '\.\./x\.json'"):
        trainer.save_folder(out, configs={"../x.json": {}})


@pytest.mark.parametrize("name", ["scores", "output"])
def test_a_head_in_place_of_another_takes_its_outputs_name(name, tmp_path):
    body = f"hidden = Relu(X) {name} = MatMul(hidden, fc)"
    model = parse(
        f"m (float[n, 5] X) => (float[n, 2] {name}) {{ {body} }}", fc=np.ones((5, 2), "f")
    )
    base = write_folder(tmp_path / "base", model)
    trainer = tuned(layers.with_head(base, [layers.Linear(4)], after="hidden", seed=0))
    trainer.save_folder(out := tmp_path / "out")
    assert_close(served(out / MODEL, {"X": X.astype("f4")})[name], trainer.predict(X))


@pytest.mark.parametrize("way", ["pickle", "checkpoint"])
@pytest.mark.parametrize("adapter", [None, LoRA(2)])
def test_a_reopened_trainer_saves_the_same_folder_when_the_base_is_gone(way, adapter, tmp_path):
    base = write_folder(tmp_path / "base", external=True)
    trainer = tuned(layers.with_head(base, [layers.MeanPool()]), adapter=adapter)
    trainer.save_folder(tmp_path / "first")
    trainer.save(checkpoint := tmp_path / "a.ckpt")
    assert str(tmp_path).encode() not in checkpoint.read_bytes()
    shutil.rmtree(base)
    again = pickle.loads(pickle.dumps(trainer)) if way == "pickle" else Trainer.load(checkpoint)
    again.save_folder(tmp_path / "second")
    assert contents(tmp_path / "second") == contents(tmp_path / "first")


def test_an_adapters_checkpoint_finds_its_moved_folder(base, tmp_path):
    (trainer := tuned(base, adapter=LoRA(2))).save(tmp_path / "a.ckpt")
    assert (tmp_path / "a.ckpt").stat().st_size < 8000
    trainer.save_folder(tmp_path / "first")
    moved = base.rename(tmp_path / "moved")
    Trainer.load(tmp_path / "a.ckpt", model=moved).save_folder(tmp_path / "second")
    assert contents(tmp_path / "second") == contents(tmp_path / "first")


def test_links_in_the_cache_become_files_and_external_data_gets_the_usual_name(tmp_path):
    snapshot = into_cache(write_folder(tmp_path / "base", external=True), tmp_path / "cache")
    (trainer := tuned(snapshot)).save_folder(out := tmp_path / "out")
    for inside in (snapshot, snapshot / "tuned", snapshot.parent):
        with pytest.raises(ValueError, match="Hugging Face's cache"):
            trainer.save_folder(inside)
    shutil.rmtree(tmp_path / "cache")
    assert contents(out).keys() == COPIED | {MODEL, "onnx/model.onnx_data"}
    assert config_of(out)["transformers.js_config"] == {"use_external_data_format": True}
    assert_close(served(out / MODEL)["last_hidden_state"], trainer.predict(X))


def test_a_quantized_file_keeps_its_name_and_its_tuning(tmp_path):
    weights = {"w": np.arange(15, dtype=np.int8).reshape(5, 3), "s": np.float32(0.1)}
    body = "d = DequantizeLinear(w, s) out = MatMul(X, d)"
    model = parse(f"m (float[n, 5] X) => (float[n, 3] out) {{ {body} }}", **weights)
    base = write_folder(tmp_path / "base")
    onnx.save(model, base / (name := "onnx/model_quantized.onnx"))
    (trainer := tuned(base / name, adapter=LoRA(2))).save_folder(out := tmp_path / "out")
    assert contents(out).keys() == COPIED | {name}
    np.testing.assert_allclose(Trainer(out).predict(X), trainer.predict(X), atol=1e-4)


@pytest.mark.stock_only
@pytest.mark.parametrize("besides", [None, ["table"]])
def test_a_folder_with_a_switchable_adapter_opens_tuned(base, besides, tmp_path):
    trainer = tuned(base, adapter=LoRA(2), trainable=besides)
    trainer.save_folder(out := tmp_path / "out", adapter_inputs=True)
    assert contents(out).keys() == COPIED | {MODEL, "onnx/adapter.onnx_adapter"}
    assert_close(*(served(each / MODEL)["last_hidden_state"] for each in (out, base)))
    assert_close(Trainer(out).predict(X), trainer.predict(X))
    further = tuned(out, adapter=LoRA(2))
    for adapter_inputs in (False, True):
        further.save_folder(again := tmp_path / "again", adapter_inputs=adapter_inputs)
        assert_close(Trainer(again).predict(X), further.predict(X))


def test_a_model_from_no_folder_takes_nothing_from_beside_it(tmp_path):
    (tmp_path / "config.json").write_text('{"model_type": "mlp", "password": "x"}')
    onnx.save(linear(np.ones((5, 1))), tmp_path / "net.onnx")
    for model, name in ((tmp_path / "net.onnx", "net.onnx"), (linear([[1.0]]), "model.onnx")):
        Trainer(model).save_folder(tmp_path / "out")
        assert contents(tmp_path / "out").keys() == {name, "ortdata.json"}


def test_the_base_is_never_written_over_under_any_name(base, tmp_path):
    Trainer(base).save_folder(ours := tmp_path / "ours")
    (tmp_path / "link").symlink_to(ours)
    before, direct = contents(ours), Trainer(ours)
    for trainer in (direct, Trainer(layers.with_head(ours, [layers.MeanPool()]))):
        for path in (ours, tmp_path / "link", ours / "onnx" / ".."):
            with pytest.raises(ValueError, match="holds the base model"):
                pickle.loads(pickle.dumps(trainer)).save_folder(path)
    Trainer(ours, adapter=LoRA()).save(tmp_path / "a.ckpt")
    with pytest.raises(ValueError, match="base model of an adapter"):
        Trainer(base).save_folder(ours)
    assert contents(ours) == before


def test_only_what_ortdata_wrote_is_replaced(base, tmp_path, monkeypatch):
    trainer, out = Trainer(base), tmp_path / "out"
    out.mkdir()
    for _ in ("empty", "ours"):
        trainer.save_folder(out)
        (out / ".DS_Store").touch()
        (out / "._ortdata.json").touch()
    (out / "onnx" / "notes.txt").write_text("mine")
    other, before = write_folder(tmp_path / "other"), contents(tmp_path)
    for path, reason in [
        (out, r"holds 'onnx/notes\.txt', which ortdata did not write"),
        (other, "which ortdata did not write"),
        (base / "onnx", "which ortdata did not write"),
        (tmp_path, "which ortdata did not write"),
        (other / "config.json", "a file"),
    ]:
        with pytest.raises(ValueError, match=reason):
            trainer.save_folder(path)
    (tmp_path / "empty").mkdir()
    monkeypatch.chdir(tmp_path / "empty")
    with pytest.raises(ValueError, match="working folder"):
        trainer.save_folder("")
    assert contents(tmp_path) == before


@pytest.mark.parametrize("stage", ["write", "swap"])
def test_a_save_that_fails_leaves_the_old_folder_and_nothing_else(
    stage, base, tmp_path, monkeypatch
):
    Trainer(base).save_folder(tmp_path / "out")
    trainer, before, rename = tuned(base), contents(tmp_path), os.replace

    def fail(path, *others):
        if stage == "write" or path.suffix == ".partial":
            raise KeyboardInterrupt
        return rename(path, *others)

    place = (_saved_folder, "write_model") if stage == "write" else (os, "replace")
    monkeypatch.setattr(*place, fail)
    with pytest.raises(KeyboardInterrupt):
        trainer.save_folder(tmp_path / "out")
    assert contents(tmp_path) == before
    assert sorted(path.name for path in tmp_path.iterdir()) == ["base", "out"]


def test_a_kill_between_the_two_renames_loses_nothing(base, tmp_path, monkeypatch):
    def kill(*paths):
        rename(*paths)
        # The disk as a kill would leave it, which runs no clean-up.
        if paths[1].suffix == ".old":
            shutil.copytree(tmp_path / "live", tmp_path / "killed")

    trainer, rename, name = tuned(base), os.replace, "a-long-name-of-a-model[1]"
    trainer.save_folder(tmp_path / "live" / name)
    with monkeypatch.context() as patch:
        patch.setattr(os, "replace", kill)
        Trainer(base).save_folder(tmp_path / "live" / name)
    (old,), out = (tmp_path / "killed").glob("*.old"), tmp_path / "killed" / name
    with pytest.raises(FileNotFoundError, match="A save was killed") as raised:
        Trainer(out)
    assert old.name in str(raised.value)
    trainer.save_folder(out.with_name(f"{name}2"))
    assert_close(Trainer(old).predict(X), trainer.predict(X))
    trainer.save_folder(out)
    assert not old.exists()


def test_a_place_that_cannot_be_written_to_is_known_beforehand(base, tmp_path, monkeypatch):
    # No mode keeps the superuser out.
    monkeypatch.setattr(os, "access", lambda path, _: path != tmp_path.resolve())
    with pytest.raises(ValueError, match="in a folder that cannot be written to"):
        check_destination(tmp_path / "runs" / "out", base / MODEL)


def test_a_tilde_is_the_home_folder(base, tmp_path, monkeypatch):
    for name in ("HOME", "USERPROFILE"):
        monkeypatch.setenv(name, str(tmp_path))
    monkeypatch.chdir(base)
    (trainer := tuned("~/base")).save_folder("~/out")
    assert_close(Trainer(tmp_path / "out").predict(X), trainer.predict(X))
    with pytest.raises(ValueError, match="Cannot write to"):
        trainer.save_folder("~/base")


def test_a_folder_named_onnx_in_another_models_keeps_its_own_configs(tmp_path):
    outer = write_folder(tmp_path / "outer", name="model.onnx")
    shutil.rmtree(outer / "onnx")
    Trainer(outer).save_folder(outer / "onnx", configs={"config.json": {"own": 1}})
    Trainer(outer / "onnx").save_folder(tmp_path / "again")
    assert config_of(tmp_path / "again")["own"] == 1


def test_a_model_cannot_name_files_outside_its_folder(base, tmp_path):
    model = layers.with_head(base, [layers.MeanPool()])
    (entry,) = model.metadata_props
    stored = json.loads(entry.value)
    entry.value = json.dumps(stored | {"files": {"../escaped.txt": "", "config.json": "e30="}})
    Trainer(model).save_folder(tmp_path / "out")
    assert contents(tmp_path / "out").keys() == {"config.json", "ortdata.json", MODEL}
    assert not (tmp_path / "escaped.txt").exists()
    entry.value = json.dumps(stored | {"model_name": "../escaped.onnx"})
    with pytest.raises(ValueError, match="folder is damaged"):
        Trainer(model)


def test_a_folder_of_a_later_format_is_neither_opened_nor_replaced(base, tmp_path):
    Trainer(base).save_folder(out := tmp_path / "out")
    manifest = json.loads((out / "ortdata.json").read_bytes())
    (out / "ortdata.json").write_text(json.dumps(manifest | {"version": 99}))
    with pytest.raises(ValueError, match="Upgrade ortdata"):
        Trainer(out)
    with pytest.raises(ValueError, match="Give another folder"):
        Trainer(base).save_folder(out)
