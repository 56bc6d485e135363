"""`doctor` and `cache`."""

import signal
import sys
from argparse import Namespace

from rich.filesize import decimal
from rich.table import Table

from kernelgauge.authoring.doctor import examine
from kernelgauge.building import cache as build_cache
from kernelgauge.building.fast.machine import prepare
from kernelgauge.cli.console import show, stop_as_on_ctrl_c, tell
from kernelgauge.evaluating.processes.launching import keeping_usual_bytecode
from kernelgauge.report.output import plain


def doctor(arguments: Namespace) -> None:
    table = Table(box=None, show_header=False, pad_edge=False)
    for subject, works, detail in examine():
        table.add_row(
            subject, plain("yes", "green") if works else plain("no", "red"), plain(detail)
        )
    show([table], sys.stdout)


def cache(arguments: Namespace) -> None:
    if arguments.action == "clear":
        build_cache.clear()
    elif arguments.action == "prepare":
        stop_as_on_ctrl_c(signal.SIGTERM, signal.SIGHUP)
        tell("compiling what fast builds share", "dim")
        with keeping_usual_bytecode():
            prepare(lambda name, done, total: tell(f"[{done}/{total}] {name}", "dim"))
    table = Table("", "entries", "size", "", box=None, header_style="dim")
    for usage in build_cache.usage():
        about = build_cache.KINDS[usage.kind]
        table.add_row(usage.kind, str(usage.entries), decimal(usage.size_bytes), about)
    show([plain(str(build_cache.cache_root())), table], sys.stdout)
