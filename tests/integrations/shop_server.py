"""An MCP server on the real SDK: `shop_server.py FOLDER` for stdio, or `FOLDER http`.

It leaves its process id and the start of a hang as files in the folder, and prints its port.
"""

import io
import os
import socket
import subprocess
import sys
import time
from pathlib import Path

import uvicorn
from mcp.server.mcpserver import Image, MCPServer
from mcp.server.mcpserver.exceptions import ToolError
from PIL import Image as Picture


def png():
    buffer = io.BytesIO()
    Picture.new("RGB", (2, 2), "red").save(buffer, "PNG")
    return buffer.getvalue()


def make_shop(folder):
    shop = MCPServer("shop", log_level="CRITICAL")

    @shop.tool()
    def find_order(order_id: str) -> str:
        """Look an order up by its id."""
        if order_id != "A17":
            raise ToolError(f"No order {order_id}.")
        return "shipped"

    @shop.tool(structured_output=False)
    def photo():
        return ["The parcel:", Image(data=png(), format="png")]

    @shop.tool()
    def pid() -> int:
        return os.getpid()

    @shop.tool()
    async def hang() -> str:
        (folder / "hanging").touch()
        time.sleep(120)  # blocks the server's loop, so it doesn't even see its stdin close

    @shop.tool()
    def spawn() -> int:
        return subprocess.Popen(["sleep", "120"], stdin=subprocess.DEVNULL).pid

    @shop.tool()
    def die() -> str:
        print("out of memory", file=sys.stderr, flush=True)
        os._exit(1)

    @shop.resource("docs://returns")
    def returns() -> str:
        return "Returns take 30 days."

    @shop.resource("docs://logo", mime_type="image/png")
    def logo() -> bytes:
        return png()

    @shop.resource("docs://terms", mime_type="application/pdf")
    def terms() -> bytes:
        buffer, page = io.BytesIO(), Picture.new("RGB", (2, 2))
        page.save(buffer, "PDF", save_all=True, append_images=[page])
        return buffer.getvalue()

    @shop.prompt()
    def apologise(days: int) -> str:
        return f"Apologise for a delay of {days} days."

    return shop


if __name__ == "__main__":
    folder = Path(sys.argv[1])
    (folder / "pid").write_text(str(os.getpid()))
    if sys.argv[2:] == ["http"]:
        listener = socket.create_server(("127.0.0.1", 0))
        print(listener.getsockname()[1], flush=True)
        config = uvicorn.Config(make_shop(folder).streamable_http_app(), log_level="critical")
        uvicorn.Server(config).run([listener])
    else:
        make_shop(folder).run()
