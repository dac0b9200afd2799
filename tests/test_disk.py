import os
import pickle
import stat
import subprocess
import sys

import onnx
import pytest

from ortdata import LoRA, Trainer
from ortdata._disk import replacing
from tests import systems
from tests.models import blobs, mlp


def contents(folder):
    return {path: path.read_bytes() for path in folder.rglob("*") if path.is_file()}


def write(path, **options):
    with replacing(path, **options) as draft:
        draft.write_text("new")


@pytest.fixture
def base(tmp_path):
    path = tmp_path / "base.onnx"
    onnx.save(mlp(), path, save_as_external_data=True, location="base.data", size_threshold=0)
    return path


@pytest.mark.parametrize("name", ["base.onnx", "base.data", "link.onnx", "folder/base.onnx"])
def test_the_base_that_a_checkpoint_names_is_not_replaced(base, name):
    base.with_name("link.onnx").symlink_to(base)
    base.with_name("folder").symlink_to(base.parent)
    trainer, saved = Trainer(base, "cross_entropy", adapter=LoRA(2)), base.with_name("a.ckpt")
    trainer.step(*blobs())
    before = contents(base.parent)
    with pytest.raises(ValueError, match="Give another path"):
        trainer.save(base.parent / name)
    trainer.save(saved)
    for each in (trainer, Trainer.load(saved), pickle.loads(pickle.dumps(trainer)), Trainer(base)):
        with pytest.raises(ValueError, match="Give another path"):
            each.save_onnx(base.parent / name)
    assert contents(base.parent).items() >= before.items()
    assert Trainer.load(saved).steps == 1


def test_loading_a_checkpoint_protects_its_base_in_a_new_place(base):
    Trainer(base, adapter=LoRA(2)).save(saved := base.with_name("a.ckpt"))
    (copy := base.with_name("copy.onnx")).write_bytes(base.read_bytes())
    with pytest.raises(ValueError, match="base model of an adapter"):
        Trainer.load(saved, model=copy).save_onnx(copy)


def test_a_base_that_no_checkpoint_names_can_be_tuned_in_place(base):
    trainer, (X, y) = Trainer(base, "cross_entropy", adapter=LoRA(2)), blobs()
    trainer.step(X, y)
    trainer.save_onnx(base)
    trainer.save(saved := base.with_name("a.ckpt"))
    for each in (Trainer(base), Trainer.load(saved)):
        assert each.predict(X) == pytest.approx(trainer.predict(X), abs=1e-5)


def test_hugging_faces_cache_is_not_harmed(tmp_path):
    cache = tmp_path / "hub" / "models--owner--name"
    blob, link = cache / "blobs" / "9f86d0", cache / "snapshots" / "main" / "onnx" / "model.onnx"
    for path in (blob, link):
        path.parent.mkdir(parents=True)
    blob.write_bytes(mlp().SerializeToString())
    link.symlink_to(blob)
    (own := tmp_path / "model.onnx").symlink_to(link)
    trainer, before = Trainer(link, "cross_entropy"), contents(cache)
    trainer.step(*blobs())
    for path in (link, blob):
        with pytest.raises(ValueError, match="Hugging Face's cache"):
            trainer.save_onnx(path)
    trainer.save_onnx(own)
    assert onnx.load(own) == trainer.to_onnx()
    assert contents(cache) == before


def test_a_folder_that_is_only_named_like_that_cache_is_written_again(tmp_path):
    (folder := tmp_path / "resnet--lr0.1" / "snapshots").mkdir(parents=True)
    (path := folder / "best.ckpt").write_text("old")
    write(path)
    assert path.read_text() == "new"


def test_a_program_that_writes_its_base_may_run_again_in_one_process(tmp_path):
    base, saved = tmp_path / "base.onnx", tmp_path / "a.ckpt"
    for _ in range(2):
        Trainer(mlp()).save_onnx(base)
        (trainer := Trainer(base, "cross_entropy", adapter=LoRA(2))).step(*blobs())
        trainer.save(saved)
    with pytest.raises(ValueError, match="base model of an adapter"):
        trainer.save_onnx(base)
    assert Trainer.load(saved).steps == 1


def test_a_missing_folder_is_named(tmp_path):
    with pytest.raises(FileNotFoundError, match=r"no such folder: '.*nowhere'"):
        write(tmp_path / "nowhere" / "a.txt")


@systems.has_special_files
def test_a_link_to_an_ordinary_file_is_followed_and_the_mode_is_kept(tmp_path):
    (file := tmp_path / "a.txt").touch(0o600)
    (link := tmp_path / "latest.txt").symlink_to(file)
    write(link)
    assert (link.is_symlink(), file.read_text()) == (True, "new")
    assert stat.S_IMODE(file.stat().st_mode) == 0o600


@systems.has_special_files
@pytest.mark.parametrize("save", [Trainer.save, Trainer.save_onnx])
def test_a_named_pipe_stays(tmp_path, save):
    os.mkfifo(pipe := tmp_path / "pipe")
    (link := tmp_path / "link.onnx").symlink_to(pipe)
    for path in (pipe, link, tmp_path):
        with pytest.raises(ValueError, match="not a regular file"):
            save(Trainer(mlp()), path)
    assert pipe.is_fifo()
    assert link.is_symlink()


def test_an_input_and_the_programs_log_stay(tmp_path):
    (path := tmp_path / "log.txt").write_text("old\n")
    with pytest.raises(ValueError, match="also an input"):
        write(path, keep=[tmp_path / "missing", path])
    code = "import sys; from ortdata._disk import destination; destination(sys.argv[1])"
    with path.open("a") as log:
        subprocess.run([sys.executable, "-c", code, path], stderr=log, check=False)
    assert path.read_text().startswith("old\n")
    assert "standard input or output" in path.read_text()


def test_the_longest_name_can_be_written(tmp_path):
    write(path := tmp_path / ("x" * 255))
    assert contents(tmp_path) == {path: b"new"}
