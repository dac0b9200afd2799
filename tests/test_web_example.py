import os
import shutil
import threading
from contextlib import contextmanager
from urllib.parse import urlsplit

import numpy as np
import pytest

from examples.web import serve
from examples.web.serve import digits, make_server, make_trainer
from ortdata import Trainer, layers
from tests.training.fits import ROOT, run_python

pytestmark = pytest.mark.browser

QUIET = ["--disable-background-networking", "--disable-component-update", "--disable-sync"]


@pytest.fixture(scope="module")
def browser():
    from playwright.sync_api import sync_playwright

    chromium = shutil.which("chromium") or shutil.which("chromium-browser")
    assert chromium, "This test needs Chromium on the PATH."
    with sync_playwright() as playwright:
        yield (browser := playwright.chromium.launch(executable_path=chromium, args=QUIET))
        browser.close()


@contextmanager
def serving(folder, port=0):
    with make_server(folder, port) as server:
        # A browser keeps an old file for longer, unless it is told not to.
        for path in folder.rglob("*"):
            os.utime(path, (1e9 + port, 1e9 + port))
        threading.Thread(target=server.serve_forever, daemon=True).start()
        try:
            yield server.server_port
        finally:
            server.shutdown()


@pytest.fixture
def page(browser, tmp_path):
    with serving(tmp_path) as port, browser.new_page() as page:
        page.goto(f"http://127.0.0.1:{port}/")
        yield page


def train(page):
    page.click("#train")
    page.wait_for_selector("#train:enabled", timeout=120_000)
    return page.inner_text("#status")


def test_a_reload_trains_the_model_of_a_restarted_server(browser, tmp_path, monkeypatch):
    data, port = digits(), 0
    with browser.new_page() as page:
        for seed in (1, 2):
            trainer = Trainer(
                layers.sequential([layers.Linear(10)], 64, seed=seed), "cross_entropy"
            )
            monkeypatch.setattr(serve, "make_trainer", lambda trainer=trainer: trainer)
            with serving(tmp_path, port) as served:
                page.reload() if port else page.goto(f"http://127.0.0.1:{served}/")
                assert train(page) == "Done"
            port, wanted = served, trainer.step(data["X"][:32], data["y"][:32])
            assert page.evaluate("window.losses[0]") == pytest.approx(wanted, rel=1e-4)


def test_a_retry_works_after_any_download_is_cut(page, monkeypatch):
    def copy_half(handler, source, output):
        content, name = source.read(), urlsplit(handler.path).path
        # One file is cut in each attempt, however often the attempt asks for it.
        if name not in cut[:-1] and cut[-1] in (None, name):
            cut[-1], content = name, content[: len(content) // 2]
        output.write(content)

    cut = [None]
    monkeypatch.setattr(serve.Handler, "copyfile", copy_half)
    while (status := train(page)).startswith("Failed") and cut[-1]:
        cut.append(None)
    assert status == "Done"
    assert {"/page.js", "/model/step.onnx", "/ort-wasm-simd-threaded.wasm"} < set(cut)


def test_the_page_trains_to_pythons_losses_and_gives_its_weights_back(page, tmp_path):
    assert not page.is_visible("#download")
    assert train(page) == "Done"

    trainer, data, losses = make_trainer(), digits(), page.evaluate("window.losses")
    starts = range(0, len(data["X"]), 32)
    wanted = [trainer.step(data["X"][k : k + 32], data["y"][k : k + 32]) for k in starts]
    np.testing.assert_allclose(losses[: len(wanted)], wanted, rtol=1e-3)
    assert len(losses) == 20 * len(wanted) == len(page.get_attribute("#curve", "points").split())
    assert float(page.inner_text("#accuracy").rstrip("%")) > 95

    with page.expect_download() as pending:
        page.click("#download")
    pending.value.save_as(state := tmp_path / "downloads" / pending.value.suggested_filename)
    done = run_python(ROOT / "examples" / "web" / "finish.py", state, folder=state.parent)
    assert f"after {len(losses)} steps: {page.inner_text('#accuracy')}" in done.stdout, done.stderr
    trainer.load_state(state)
    written = Trainer(state.with_name("digits.onnx"))
    np.testing.assert_allclose(written.predict(data["X"]), trainer.predict(data["X"]), atol=1e-4)
    assert trainer.step(data["X"][:32], data["y"][:32]) < 0.1
