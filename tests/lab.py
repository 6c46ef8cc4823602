"""A real JupyterLab in headless Chromium, with one notebook of one cell."""

import json
import os
import secrets
import shutil
import subprocess
import sys
import time
from contextlib import contextmanager

import nbformat
from helpers import write_files
from playwright.sync_api import expect, sync_playwright

BROWSER = shutil.which("chromium") or shutil.which("google-chrome")
QUIET = "--disable-gpu --disable-quic --disable-background-networking --disable-component-update --disable-sync"
SETTINGS = {
    "notebook-extension/tracker.jupyterlab-settings": '{"windowingMode": "none"}',
    "apputils-extension/notification.jupyterlab-settings": '{"fetchNews": "false", "checkForUpdates": false}',
}
OPTIONS = """--no-browser --allow-root --ip 127.0.0.1 --port 0 --expose-app-in-browser --LabApp.news_url None
--LabApp.check_for_updates_class jupyterlab.NeverCheckForUpdate --LabApp.extension_manager readonly"""
SESSION = "window.jupyterapp?.shell.currentWidget?.sessionContext"
RUN = """async (code) => {
    const cell = jupyterapp.shell.currentWidget.content.widgets[0];
    cell.model.sharedModel.setSource(code);
    cell.inputHidden = true;
    await jupyterapp.commands.execute("notebook:run-cell");
    return cell.model.outputs.toJSON().flatMap((output) => output.traceback ?? []).join("\\n");
}"""
ASK = f"""async (code) => {{
    const request = {{ code: "", silent: true, user_expressions: {{ answer: code }} }};
    return (await {SESSION}.session.kernel.requestExecute(request).done).content.user_expressions.answer;
}}"""


class Lab:
    def __init__(self, page, home):
        self.page, self.home = page, home
        self.output = page.locator(".jp-CodeCell .jp-OutputArea").first

    def run(self, code):
        """Run `code` in the cell, and give the cell's output."""
        traceback = self.page.evaluate(RUN, code)
        assert not traceback, traceback
        return self.output

    def value(self, expression):
        """What the kernel makes of it, by way of JSON."""
        answer = self.page.evaluate(ASK, f"__import__('json').dumps({expression}).encode().hex()")
        assert answer["status"] == "ok", answer
        return json.loads(bytes.fromhex(answer["data"]["text/plain"].strip("'")))

    def command(self, name, **arguments):
        self.page.evaluate("([name, given]) => jupyterapp.commands.execute(name, given)", [name, arguments])

    def wait_for_the_kernel(self):
        self.page.wait_for_function(f"{SESSION}?.session?.kernel?.status == 'idle'")

    def restart(self):
        self.page.evaluate(f"{SESSION}.restartKernel()")
        self.wait_for_the_kernel()


def wait_until(condition):
    while not condition():
        time.sleep(0.05)


@contextmanager
def jupyter_lab(home):
    """`home` is the notebook's folder."""
    token, kernel = secrets.token_hex(), {"name": "python3", "display_name": "Python 3", "language": "python"}
    notebook = nbformat.v4.new_notebook(cells=[nbformat.v4.new_code_cell()], metadata={"kernelspec": kernel})
    nbformat.write(notebook, home / "a.ipynb")
    write_files(home / "config/lab/user-settings/@jupyterlab", SETTINGS)
    command = [sys.executable, "-m", "jupyterlab", *OPTIONS.split(), "--IdentityProvider.token", token]
    env = os.environ | {"JUPYTER_RUNTIME_DIR": str(home / "run"), "JUPYTER_CONFIG_DIR": str(home / "config")}

    def announced():
        assert server.poll() is None
        return [path for path in home.glob("run/jpserver-*.json") if path.read_text().endswith("}")]

    with subprocess.Popen(command, cwd=home, env=env) as server:
        try:
            with sync_playwright() as playwright:
                browser = playwright.chromium.launch(executable_path=BROWSER, args=QUIET.split())
                page = browser.new_page(viewport={"width": 1150, "height": 1300}, permissions=["clipboard-read"])
                page.route(lambda url: not url.startswith("http://127.0.0.1:"), lambda route: route.abort())
                page.set_default_timeout(120_000)
                expect.set_options(timeout=60_000)
                wait_until(announced)
                port = json.loads(announced()[0].read_text())["port"]
                page.goto(f"http://127.0.0.1:{port}/doc/tree/a.ipynb?token={token}")
                lab = Lab(page, home)
                lab.wait_for_the_kernel()
                yield lab
                browser.close()
        finally:
            server.terminate()
