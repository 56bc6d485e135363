"""`McpTools` over the Model Context Protocol, on standard input and output."""

import functools
import inspect
import os
import select
import threading
import time
from collections.abc import Callable
from typing import Any

from mcp.server.mcpserver import MCPServer
from mcp.server.mcpserver.exceptions import ToolError
from mcp.types import CallToolResult, TextContent, ToolAnnotations

from kernelgauge import __version__
from kernelgauge.agents.mcp_tools import McpTools
from kernelgauge.errors import KernelgaugeError
from kernelgauge.serving.bodies import warnings_about

_INSTRUCTIONS = """\
Checks and times GPU kernels. Read a definition with get_definition, start from get_stub, and call
evaluate until it passes. Then make it faster: profile says what limits it, and best_so_far what
to beat. If results are wrong at random or it crashes, call sanitize.
For an operator that list_definitions lacks, call add_problem first."""
_LAST_ANSWERS_S = 3


class _Server(MCPServer[Any]):
    async def call_tool(self, name: str, arguments: dict[str, Any], context: Any = None) -> Any:
        """The SDK drops an argument that the tool does not have, in silence."""
        result = await super().call_tool(name, arguments, context)
        (tool,) = (tool for tool in await self.list_tools() if tool.name == name)
        known = [*tool.input_schema["properties"]]
        if isinstance(result, CallToolResult):
            for warning in warnings_about([key for key in arguments if key not in known], known):
                result.content.append(TextContent(type="text", text=f"Warning: {warning}"))
        return result


def serve(tools: McpTools) -> None:
    """Until the client closes standard input."""
    server = _Server(
        "kernelgauge", instructions=_INSTRUCTIONS, version=__version__, log_level="WARNING"
    )
    reading = (
        tools.list_definitions,
        tools.get_definition,
        tools.get_stub,
        tools.best_so_far,
    )
    for tool in (*reading, tools.add_problem, tools.evaluate, tools.profile, tools.sanitize):
        server.add_tool(
            _telling_errors(tool),
            description=inspect.getdoc(tool),
            annotations=ToolAnnotations(read_only_hint=tool in reading),
            structured_output=False,
        )
    threading.Thread(target=_exit_at_end_of_input, args=[os.dup(0), tools], daemon=True).start()
    server.run("stdio")


def _exit_at_end_of_input(descriptor: int, tools: McpTools) -> None:
    """The SDK waits for a running tool, which may take minutes, with nobody left to answer."""
    poll = select.poll()
    poll.register(descriptor, select.POLLRDHUP)  # a pipe's end is reported unasked
    poll.poll()
    time.sleep(_LAST_ANSWERS_S)
    tools.close()
    os._exit(0)


def _telling_errors(tool: Callable[..., str]) -> Callable[..., str]:
    """The SDK hides the words of any other exception from the model."""

    @functools.wraps(tool)
    def call(**arguments: Any) -> str:
        try:
            return tool(**arguments)
        except KernelgaugeError as error:
            raise ToolError(str(error)) from None

    return call
