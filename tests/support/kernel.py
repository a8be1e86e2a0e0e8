"""A real kernel, driven as a front end drives it."""

import os
import queue
import re
import sys
import time
from contextlib import contextmanager
from dataclasses import dataclass, field
from tempfile import TemporaryDirectory

from jupyter_client.manager import KernelManager

WIDGET = "application/vnd.jupyter.widget-view+json"


@dataclass
class Result:
    """What a cell left behind. `displays` has each display as it was last updated."""

    messages: list = field(default_factory=list)
    displays: dict = field(default_factory=dict)
    stdout: str = ""
    stderr: str = ""
    value: str | None = None
    reply: dict = field(default_factory=dict)

    @property
    def ok(self):
        return self.reply["status"] == "ok"

    @property
    def error(self):
        """The failure as the user reads it."""
        shown = [m["content"]["traceback"] for m in self.messages if m["msg_type"] == "error"]
        text = "\n".join(line for lines in shown for line in lines) + self.stderr
        return re.sub(r"\x1b\[[\d;]*m", "", text)

    @property
    def view(self):
        [only] = self.displays.values()
        return only

    def take(self, message):
        self.messages.append(message)
        kind, content = message["msg_type"], message["content"]
        if kind == "stream":
            setattr(self, content["name"], getattr(self, content["name"]) + content["text"])
        elif kind == "execute_result":
            self.value = content["data"]["text/plain"]
        elif kind in ("display_data", "update_display_data"):
            place = content.get("transient", {}).get("display_id", len(self.messages))
            self.displays[place] = content["data"]

    def live(self):
        """The id and the latest HTML of the cell's widget."""
        for message in reversed(self.messages):
            state = message["content"].get("data", {}).get("state", {})
            if message["msg_type"].startswith("comm_") and "html" in state:
                return message["content"]["comm_id"], state["html"]
        return None, ""


class Kernel:
    def __init__(self, manager, folder):
        self.manager, self.folder = manager, folder
        self.client = manager.client()
        self.client.start_channels()
        self.client.wait_for_ready(60)

    def start(self, code, attended=True, **metadata):
        """JupyterLab's `metadata` has the `cellId`, and the ids of `deletedCells`."""
        content = {"code": code, "silent": False, "allow_stdin": attended, "stop_on_error": False}
        request = self.client.session.msg("execute_request", content, metadata=metadata)
        self.client.shell_channel.send(request)
        self._id = request["header"]["msg_id"]
        self.result, self._idle = Result(), False

    def wait_for(self, condition, seconds=60):
        deadline = time.monotonic() + seconds
        while not condition(self.result):
            assert time.monotonic() < deadline, f"timed out\n{self.result.error}"
            try:
                message = self.client.get_iopub_msg(timeout=0.05)
            except queue.Empty:
                continue
            if message["msg_type"] != "status":
                self.result.take(message)
            elif message["parent_header"].get("msg_id") == self._id:
                self._idle = message["content"]["execution_state"] == "idle"
        return self.result

    def finish(self, seconds=60):
        self.wait_for(lambda _: self._idle, seconds)
        while not self.result.reply:
            reply = self.client.get_shell_msg(timeout=seconds)
            if reply["parent_header"]["msg_id"] == self._id:
                self.result.reply = reply["content"]
        return self.result

    def attempt(self, code, attended=True, **metadata):
        self.start(code, attended, **metadata)
        return self.finish()

    def run(self, code, attended=True, **metadata):
        result = self.attempt(code, attended, **metadata)
        assert result.ok, result.error
        return result

    def eval(self, expression):
        return self.run(expression).value

    def interrupt(self):
        self.manager.interrupt_kernel()

    def click(self, **message):
        """Like a user, wait until the widget is shown. Before that, it may not be listening."""
        self.wait_for(lambda result: any(WIDGET in shown for shown in result.displays.values()))
        data = {"method": "custom", "content": message}
        content = {"comm_id": self.result.live()[0], "data": data}
        self.client.shell_channel.send(self.client.session.msg("comm_msg", content))

    def complete(self, code):
        return self.client.complete(code, reply=True, timeout=30)["content"]["matches"]


def kernel_environment(folder):
    kept = {k: v for k, v in os.environ.items() if not k.endswith("_API_KEY")}
    for name in ("REJELLY_MODEL", "OPENAI_BASE_URL", "ANTHROPIC_BASE_URL"):
        kept.pop(name, None)
    return kept | {"REJELLY_HOME": str(folder / ".rejelly"), "IPYTHONDIR": str(folder / ".ipython")}


@contextmanager
def start_kernel(folder, python=sys.executable, **variables):
    """It uses socket files, as another process may take a free port before the kernel binds it."""
    with TemporaryDirectory() as sockets:
        manager = KernelManager(transport="ipc", ip=os.path.join(sockets, "kernel"))
        manager.kernel_spec.argv = [python, "-m", "ipykernel_launcher", "-f", "{connection_file}"]
        manager.start_kernel(cwd=str(folder), env=kernel_environment(folder) | variables)
        kernel = Kernel(manager, folder)
        try:
            yield kernel
        finally:
            kernel.client.stop_channels()
            manager.shutdown_kernel(now=True)
