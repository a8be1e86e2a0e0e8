"""The notebook's own costs, in a real kernel with the live view and the store on."""

import tempfile
from pathlib import Path

from tests.benchmarks.frameworks.work import KEY, MODEL, Work
from tests.support.kernel import start_kernel

ASK = "%%agent --model hosted --out answer\nequip_instruction('Begin.')\nawait prompt_agent()"


def cpu_of(kernel, cell):
    before = float(kernel.eval("time.process_time()"))
    kernel.run(cell)
    return float(kernel.eval("time.process_time()")) - before


def stream(kernel, work, port):
    options = f"provider='openai', api='chat', base_url={work.url(port)!r}, api_key={KEY!r}"
    kernel.run(
        f"from rejelly_nb.models import OpenAIModel\nhosted = OpenAIModel({MODEL!r}, {options})"
    )
    cpu = cpu_of(kernel, ASK)
    assert kernel.eval("answer") == repr(work.text)
    return cpu / work.words


def measure(port):
    with tempfile.TemporaryDirectory() as folder:
        with start_kernel(Path(folder)) as kernel:
            kernel.run("import time")
            figures = {"import openai": cpu_of(kernel, "import openai")}
        with start_kernel(Path(folder)) as kernel:
            kernel.run("import time")
            figures["load_ext"] = cpu_of(kernel, "%load_ext rejelly_nb")
            stream(kernel, Work(words=600, pace_ms=1), port)  # loads aiohttp and the widget
            figures["magic paced"] = stream(kernel, Work(words=4000, pace_ms=1), port)
            figures["magic burst"] = stream(kernel, Work(words=20_000), port)
    return figures
