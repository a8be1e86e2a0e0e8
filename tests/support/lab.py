"""A real JupyterLab on loopback, in a real Chromium."""

import json
import os
import signal
import subprocess
import sys
import time
import urllib.request
from contextlib import contextmanager, suppress

import nbformat
from playwright.sync_api import sync_playwright

from tests.support.kernel import kernel_environment
from tests.support.programs import free_port, require_program

TOKEN = "testing"
OFFLINE = [
    "--LabApp.news_url=None",
    "--LabApp.check_for_updates_class=jupyterlab.NeverCheckForUpdate",
    "--LabApp.extension_manager=readonly",
]
QUIET_CHROMIUM = [
    "--disable-background-networking",
    "--disable-component-update",
    "--disable-quic",
    "--disable-sync",
    "--host-resolver-rules=MAP * ~NOTFOUND, EXCLUDE 127.0.0.1",
]
SETTINGS = {
    "@jupyterlab/apputils-extension/notification": {"fetchNews": "false", "checkForUpdates": False},
    # By default it gives up after a second, which a kernel's first completion can take.
    "@jupyterlab/completer-extension/manager": {"providerTimeout": 30_000},
    "@jupyterlab/notebook-extension/tracker": {"windowingMode": "none"},
}


def write_notebook(path, *cells):
    kernelspec = {"name": "python3", "display_name": "Python 3", "language": "python"}
    code = [nbformat.v4.new_code_cell(cell) for cell in cells]
    nbformat.write(nbformat.v4.new_notebook(cells=code, metadata={"kernelspec": kernelspec}), path)


@contextmanager
def start_server(folder, command=(sys.executable, "-m", "jupyterlab"), **variables):
    """Yields the server's URL. Its settings, workspaces and trust are kept in `folder`."""
    home, port = folder / ".jupyter", free_port()
    for name, values in SETTINGS.items():
        path = home / "lab/user-settings" / f"{name}.jupyterlab-settings"
        path.parent.mkdir(parents=True, exist_ok=True)
        path.write_text(json.dumps(values))
    places = {"JUPYTER_CONFIG_DIR": str(home), "JUPYTER_DATA_DIR": str(home / "data")}
    options = [f"--port={port}", "--ip=127.0.0.1", "--no-browser", "--allow-root", *OFFLINE]
    options += [f"--IdentityProvider.token={TOKEN}", "--LabApp.expose_app_in_browser=True"]
    environment = kernel_environment(folder) | places | variables
    with (home / "server.log").open("w") as log:
        server = subprocess.Popen(
            [*command, *options], cwd=folder, env=environment, stdout=log, stderr=log
        )
    try:
        url = f"http://127.0.0.1:{port}"
        _wait_until_up(url, server, home / "server.log")
        yield url
    finally:
        server.send_signal(signal.SIGTERM)
        server.wait(30)


def _wait_until_up(url, server, log):
    """Only the test's timeout bounds this, as `uv run` may first have to build the project."""
    while server.poll() is None:
        with suppress(OSError), urllib.request.urlopen(f"{url}/api", timeout=5):
            return
        time.sleep(0.1)
    raise AssertionError(log.read_text())


@contextmanager
def start_browser():
    path = os.environ.get("CHROMIUM") or require_program("chromium", "chromium-browser")
    with sync_playwright() as playwright:
        browser = playwright.chromium.launch(executable_path=path, args=QUIET_CHROMIUM)
        try:
            yield browser
        finally:
            browser.close()


class Lab:
    """One page of JupyterLab. `outside` collects the requests that tried to leave the server."""

    def __init__(self, browser, url, width=1200, height=900, scale=1):
        viewport = {"width": width, "height": height}
        self.url, self.outside = url, []
        # With no GPU, a spinner keeps a core busy.
        self.page = browser.new_page(
            viewport=viewport, device_scale_factor=scale, reduced_motion="reduce"
        )
        self.page.set_default_timeout(60_000)
        self.page.on("request", self._note_request)

    def _note_request(self, request):
        if not request.url.startswith((self.url, "data:", "blob:")):
            self.outside.append(request.url)

    def load(self, workspace="default"):
        self.page.goto(f"{self.url}/lab/workspaces/{workspace}?token={TOKEN}&reset")
        self.page.wait_for_function("window.jupyterapp")
        self.page.evaluate("jupyterapp.restored.then(() => jupyterapp.shell.collapseLeft())")

    def open(self, path, kernel=True, workspace="default"):
        self.load(workspace)
        self.open_another(path, kernel)

    def close_all(self):
        """Close every document and sidebar, and end every kernel."""
        self.page.evaluate(
            """async () => {
                const { shell, serviceManager } = jupyterapp;
                for (const widget of [...shell.widgets("main")]) widget.dispose();
                shell.collapseLeft();
                shell.collapseRight();
                await serviceManager.sessions.shutdownAll();
            }"""
        )

    def reload(self):
        """As the user does, and leaving what is not saved."""
        self.page.reload()
        self.page.wait_for_function("window.jupyterapp?.shell.currentWidget?.context?.path")
        self.page.evaluate("jupyterapp.restored")

    def open_another(self, path, kernel=True):
        preference = {"shouldStart": kernel, "canStart": kernel}
        self.page.evaluate(
            """async (args) => {
                const panel = await jupyterapp.commands.execute("docmanager:open", args);
                await panel.context.ready;
            }""",
            {"path": path, "factory": "Notebook", "kernelPreference": preference},
        )
        if kernel:
            self.wait_until_idle()

    def wait_until_idle(self):
        status = "jupyterapp.shell.currentWidget?.sessionContext?.kernelDisplayStatus"
        self.page.wait_for_function(f"{status} === 'idle'")

    def command(self, name, wait=True, **args):
        call = "jupyterapp.commands.execute(name, args)"
        body = f"await {call}" if wait else f"void {call}"
        self.page.evaluate(f"async ([name, args]) => {{ {body}; }}", [name, args])

    def run_all(self, wait=True):
        self.command("notebook:run-all-cells", wait)

    def run_cell(self, index, wait=True):
        self.page.evaluate(f"jupyterapp.shell.currentWidget.content.activeCellIndex = {index}")
        self.command("notebook:run-cell", wait)

    def cell(self, index):
        return self.page.locator(".jp-NotebookPanel:visible .jp-Cell").nth(index)

    def view(self, index):
        return self.cell(index).locator(".rj-view")

    def save(self):
        self.page.evaluate("jupyterapp.shell.currentWidget.context.save()")
