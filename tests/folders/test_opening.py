import shutil
from fnmatch import fnmatch
from functools import partial
from pathlib import Path

import huggingface_hub
import numpy as np
import pytest

from ortdata import Trainer
from ortdata._folders import Folder, locate
from tests.folders.samples import X, contents, into_cache, served, write_folder


@pytest.fixture
def hub(tmp_path, monkeypatch):
    """A hub that has the folders in `remote`, and notes each repository that is asked for."""
    asked = []

    def listed(repository, revision):
        asked.append((repository, revision))
        if not (tmp_path / "remote" / repository).is_dir():
            raise ConnectionError("no answer")
        return [*contents(tmp_path / "remote" / repository)]

    def download(repository, revision, allow_patterns):
        for name in contents(source := tmp_path / "remote" / repository):
            if any(fnmatch(name, pattern) for pattern in allow_patterns):
                (tmp_path / "fetched" / name).parent.mkdir(parents=True, exist_ok=True)
                shutil.copy(source / name, tmp_path / "fetched" / name)
        return str(tmp_path / "fetched")

    monkeypatch.setattr(huggingface_hub, "list_repo_files", listed)
    monkeypatch.setattr(huggingface_hub, "snapshot_download", download)
    in_cache = partial(huggingface_hub.try_to_load_from_cache, cache_dir=tmp_path / "cache")
    monkeypatch.setattr(huggingface_hub, "try_to_load_from_cache", in_cache)
    monkeypatch.chdir(tmp_path)
    return asked


def with_files(folder, names):
    for name in names.split():
        (folder / name).parent.mkdir(parents=True, exist_ok=True)
        (folder / name).touch()
    return folder


@pytest.mark.parametrize(
    "names",
    [
        "model.onnx onnx/model.onnx a.onnx",
        "onnx/model.onnx onnx/model_O4.onnx onnx/model_quantized.onnx",
        "net.onnx net_int8.onnx net.quant.onnx",
        "cpu/int4/only.onnx cpu/int4/only.onnx.data",
        "net.ONNX ._net.ONNX .ipynb_checkpoints/a.onnx",
    ],
)
def test_the_plain_file_is_taken(names, tmp_path):
    assert locate(with_files(tmp_path, names)) == tmp_path / names.split()[0]


@pytest.mark.parametrize(
    "names", ["encoder_model.onnx decoder_model.onnx", "a_fp16.onnx a_q4.onnx", "v.onnx v_2.onnx"]
)
def test_with_no_plain_file_the_choice_is_named(names, tmp_path):
    with_files(tmp_path / "onnx", names)
    for name in names.split():
        with pytest.raises(ValueError, match=f"several ONNX files.*'onnx/{name}'"):
            Trainer(tmp_path)
        assert (
            locate(tmp_path, name) == locate(tmp_path, f"onnx/{name}") == tmp_path / "onnx" / name
        )
        with pytest.raises(ValueError, match=f"must be one of .*'onnx/{name}'"):
            locate(tmp_path, "other.onnx")


def test_a_folder_with_no_onnx_file_is_told_how_to_export(tmp_path):
    with pytest.raises(ValueError, match=r"holds no ONNX file.*optimum-cli export onnx"):
        Trainer(with_files(tmp_path, "config.json model.safetensors"))


@pytest.mark.parametrize(
    "path",
    [Path("a/b"), "a", "./a/b", "../b", "/a/b", "~/b", "a/b/c", "a/b/", "a/b.onnx", "here/typo"],
    ids=str,
)
def test_what_is_evidently_a_path_never_goes_to_the_hub(path, hub):
    Path("here").mkdir()
    for opened in (Trainer, locate):
        with pytest.raises(FileNotFoundError, match="No such file"):
            opened(path)
    assert not hub


def test_only_the_needed_files_are_downloaded(hub, tmp_path):
    remote = write_folder(tmp_path / "remote" / "owner" / "name", external=True)
    expected = served(remote / "onnx/model.onnx")["last_hidden_state"]
    np.testing.assert_allclose(Trainer("owner/name").predict(X), expected, atol=1e-6)
    needed = {"config.json", "tokenizer.json", "1_Pooling/config.json"}
    assert contents(tmp_path / "fetched").keys() == needed | {"onnx/model.onnx", "onnx/weights.bin"}
    assert locate("hf://owner/name@v2/onnx/model_quantized.onnx").name == "model_quantized.onnx"
    assert hub[-1] == ("owner/name", "v2")


def test_with_no_answer_from_the_hub_the_cache_serves(hub, tmp_path):
    with pytest.raises(OSError, match=r"no folder 'owner/name', and Hugging Face .*no answer"):
        Trainer("owner/name")
    snapshot = into_cache(write_folder(tmp_path / "base"), tmp_path / "cache")
    assert locate("owner/name") == snapshot / "onnx/model.onnx"
    assert locate("owner/name", "model_quantized.onnx") == snapshot / "onnx/model_quantized.onnx"
    assert Folder.around(locate("owner/name")).name == "owner/name"


def test_a_bad_config_or_tokenizer_is_named(tmp_path):
    write_folder(tmp_path)
    (tmp_path / "config.json").write_text('{"a": "é"}', encoding="utf-8-sig")
    (tmp_path / "tokenizer_config.json").write_text('{"a": ')
    (tmp_path / "generation_config.json").write_text("[]")
    folder = Folder.around(locate(tmp_path))
    assert (folder.config("config.json"), folder.config("modules.json")) == ({"a": "é"}, {})
    for name in ("tokenizer_config.json", "generation_config.json"):
        with pytest.raises(ValueError, match=f"The {name} of"):
            folder.config(name)
    with pytest.raises(ValueError, match=r"tokenizer\.json of .* cannot be read"):
        folder.tokenizer()
    (tmp_path / "tokenizer.json").unlink()
    with pytest.raises(ValueError, match=r"has no tokenizer\.json"):
        Folder.around(locate(tmp_path)).tokenizer()


@pytest.mark.slow
def test_a_published_repository_opens_by_its_id(tmp_path):
    path = locate("Xenova/all-MiniLM-L6-v2", "model_quantized.onnx")
    assert path == locate("hf://Xenova/all-MiniLM-L6-v2/onnx/model_quantized.onnx")
    assert Folder.around(path).tokenizer().encode("hello").tokens == ["[CLS]", "hello", "[SEP]"]
    with pytest.raises(ValueError, match="holds no ONNX file"):
        Trainer("distilbert/distilgpt2")
