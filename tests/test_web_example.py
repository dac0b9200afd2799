import shutil
import threading

import numpy as np
import pytest

from examples.web.serve import digits, make_server, make_trainer
from ortdata import Trainer
from tests.training.fits import ROOT, run_python

pytestmark = pytest.mark.browser

QUIET = ["--disable-background-networking", "--disable-component-update", "--disable-sync"]


@pytest.fixture
def page(tmp_path):
    from playwright.sync_api import sync_playwright

    chromium = shutil.which("chromium") or shutil.which("chromium-browser")
    assert chromium, "This test needs Chromium on the PATH."
    with make_server(tmp_path, 0) as server, sync_playwright() as playwright:
        threading.Thread(target=server.serve_forever, daemon=True).start()
        browser = playwright.chromium.launch(executable_path=chromium, args=QUIET)
        page = browser.new_page()
        page.goto(f"http://127.0.0.1:{server.server_port}/")
        yield page
        browser.close()
        server.shutdown()


def test_the_page_trains_to_pythons_losses_and_gives_its_weights_back(page, tmp_path):
    assert not page.is_visible("#download")
    page.click("#train")
    page.wait_for_selector("#train:enabled", timeout=120_000)
    assert page.inner_text("#status") == "Done"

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
