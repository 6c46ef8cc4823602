"""The widgets in a real JupyterLab, in headless Chromium. SCREENSHOTS=folder keeps a picture of each cell."""

import json
import os
import secrets
import shutil
import subprocess
import sys
import time
from pathlib import Path

import nbformat
import pytest
from helpers import write_files
from playwright.sync_api import expect, sync_playwright

pytestmark = pytest.mark.xdist_group("lab")  # one server for all of them
BROWSER = shutil.which("chromium") or shutil.which("google-chrome")
QUIET = [
    "--disable-gpu",
    "--disable-quic",
    "--disable-background-networking",
    "--disable-component-update",
    "--disable-sync",
]
CELLS = {
    "setup": """import mediakit as mk
from mediakit.testing.samples import sample_folder
bucket = mk.Bucket(resolution=160, multiple=32, square=True, crop="random")
ds = mk.from_folder(sample_folder()).map(bucket, mk.Decode(clips=mk.clips.window(8, fps=4), audio=True))""",
    "dataset": "mk.explore(ds.map(mk.Tokenize(mk.byte_tokenizer())))",
    "video": 'mk.explore(mk.Video(sample_folder() / "videos/red_circle_right.mp4"))',
    "loader": "mk.explore(mk.Loader(ds, batch_size=3))",
    "report": "mk.explore(mk.check(ds, workers=0, progress=False))",
    "text": r"""captions = ["from $5 to $9, \\(x\\)", "<img src=x onerror='window.ran=1'>"]
captions += ["قطة على السطح.", "屋根の上の猫 🐈", "on " * 900]
odd = mk.from_items({"image": sample_folder() / "images/red_circle.jpg", "caption": text} for text in captions)
display(odd, mk.explore(odd))""",
    "sound": 'mk.read_audio(sample_folder() / "videos/red_circle_right.mp4")',
}


@pytest.fixture(scope="module")
def lab(tmp_path_factory):
    if not BROWSER:
        pytest.skip("needs Chromium")
    home, token = tmp_path_factory.mktemp("lab"), secrets.token_hex()
    kernel = {"kernelspec": {"name": "python3", "display_name": "Python 3", "language": "python"}}
    nbformat.write(
        nbformat.v4.new_notebook(cells=[*map(nbformat.v4.new_code_cell, CELLS.values())], metadata=kernel),
        home / "a.ipynb",
    )
    settings = {
        "notebook-extension/tracker.jupyterlab-settings": '{"windowingMode": "none"}',
        "apputils-extension/notification.jupyterlab-settings": '{"fetchNews": "false", "checkForUpdates": false}',
    }
    write_files(home / "config/lab/user-settings/@jupyterlab", settings)
    options = (
        f"--no-browser --allow-root --ip 127.0.0.1 --port 0 --IdentityProvider.token {token} --expose-app-in-browser"
    )
    options += " --LabApp.news_url None --LabApp.check_for_updates_class jupyterlab.NeverCheckForUpdate"
    options += " --LabApp.extension_manager readonly"
    env = os.environ | {"JUPYTER_RUNTIME_DIR": str(home / "run"), "JUPYTER_CONFIG_DIR": str(home / "config")}
    with subprocess.Popen([sys.executable, "-m", "jupyterlab", *options.split()], cwd=home, env=env) as server:
        try:
            while not (found := [path for path in home.glob("run/jpserver-*.json") if path.read_text().endswith("}")]):
                assert server.poll() is None
                time.sleep(0.1)
            with sync_playwright() as playwright:
                browser = playwright.chromium.launch(executable_path=BROWSER, args=QUIET)
                page = browser.new_page(viewport={"width": 1150, "height": 2600}, permissions=["clipboard-read"])
                page.route(lambda url: not url.startswith("http://127.0.0.1:"), lambda route: route.abort())
                page.set_default_timeout(120_000)
                expect.set_options(timeout=120_000)
                page.goto(f"http://127.0.0.1:{json.loads(found[0].read_text())['port']}/doc/tree/a.ipynb?token={token}")
                page.wait_for_function(
                    "window.jupyterapp?.shell.currentWidget?.sessionContext?.session?.kernel?.status == 'idle'"
                )
                page.evaluate("window.jupyterapp.commands.execute('notebook:run-all-cells')")
                yield page
                browser.close()
        finally:
            server.terminate()


@pytest.fixture
def cell(lab, request):
    name = request.node.name.removeprefix("test_")
    output = lab.locator(".jp-CodeCell").nth(list(CELLS).index(name)).locator(".jp-OutputArea").first
    yield output
    if folder := os.environ.get("SCREENSHOTS"):
        output.screenshot(path=Path(folder, f"{name}.png"))


def test_dataset(cell):
    expect(cell).to_contain_text("failed in Bucket: not_media")
    cell.get_by_role("button", name="Next").click()
    expect(cell).to_contain_text("page 2: 9 from records 11 to 19")
    cell.get_by_placeholder("search captions").fill("red circle")
    cell.get_by_placeholder("search captions").press("Enter")
    expect(cell.get_by_role("button", name="Open")).to_have_count(2)
    cell.get_by_role("button", name="Open").last.click()
    expect(cell).to_contain_text("videos/red_circle_right.mp4, with seed 0")
    cell.get_by_role("button", name="Re-roll").click()
    expect(cell).to_contain_text("with seed 1")
    expect(cell).to_contain_text("supervised")
    expect(cell.locator("img[src^='data:image/webp']")).to_have_js_property("naturalWidth", 160)


def test_video(cell, lab):
    cell.locator(".noUi-handle").press("End")
    expect(cell).to_contain_text("#99  3.960 s")
    cell.locator("select").first.select_option("window")
    cell.locator("select").last.select_option("pad")
    expect(cell.locator("pre")).to_contain_text("mk.clips.window(6, fps=4.0), size=224, fit='pad', rng=0")
    cell.get_by_role("button", name="Copy the code").click()
    assert lab.evaluate("navigator.clipboard.readText()").strip() == cell.locator("pre").inner_text()


def test_loader(cell):
    cell.get_by_role("button", name="Next").click()
    expect(cell).to_contain_text("epoch 0, batch 2")
    cell.get_by_role("button", name="Previous").click()
    expect(cell).to_contain_text("epoch 0, batch 1")


def test_report(cell):
    cell.locator("select").first.select_option("stage")
    cell.locator("select").last.select_option("Bucket (3)")
    expect(cell).to_contain_text("the download was probably cut off")


def test_text(cell, lab):
    expect(cell.get_by_text("from $5 to $9, \\(x\\)")).to_have_count(2)
    assert cell.get_by_text("قطة على السطح.").first.evaluate("e => getComputedStyle(e).direction") == "rtl"
    assert cell.get_by_text("on on on").first.bounding_box()["height"] < 40
    lab.wait_for_timeout(1000)  # for MathJax to have its turn
    assert not cell.locator("mjx-container").count() and lab.evaluate("window.ran") is None


def test_sound(cell):
    expect(cell.locator("audio")).to_have_js_property("readyState", 4)
    assert cell.locator("audio").evaluate("e => e.duration") == pytest.approx(4, abs=0.2)
