"""`serve` and `mcp`."""

import signal
from argparse import Namespace
from contextlib import closing, suppress
from pathlib import Path

from kernelgauge.cli.console import stop_as_on_ctrl_c, tell
from kernelgauge.cli.settings import benchmark_config
from kernelgauge.evaluating.extras import requiring
from kernelgauge.serving.access import Access, take_token


def serve(arguments: Namespace) -> None:
    access, config = Access(arguments.host, take_token()), benchmark_config(arguments)
    with requiring("serve", "kernelgauge serve"):
        from kernelgauge.serving import server

    def ready(url: str, store: Path) -> None:
        tell(f"Serving{' with a token' if access.token else ''}; the tasks are in {store}")
        print(url, flush=True)

    options = server.Options(
        dataset=arguments.dataset or arguments.local,
        access=access,
        port=arguments.port,
        store=arguments.store,
        max_queue=arguments.max_queue,
        max_body_bytes=arguments.max_body_mb << 20,
        keep_s=arguments.keep_hours and 3600 * arguments.keep_hours,
        keep_bytes=arguments.keep_mb and arguments.keep_mb << 20,
    )
    stop_as_on_ctrl_c(signal.SIGTERM)
    with suppress(KeyboardInterrupt):  # the usual way to stop it
        server.serve(options, config, ready)


def mcp(arguments: Namespace) -> None:
    from kernelgauge.agents.mcp_tools import McpTools

    with requiring("mcp", "kernelgauge mcp"):
        from kernelgauge.serving import mcp_server

    config = benchmark_config(arguments)
    with closing(McpTools(arguments.dataset, config, arguments.save_results)) as tools:
        if arguments.dataset:
            tools.list_definitions()  # fail now if the path is wrong
        mcp_server.serve(tools)
