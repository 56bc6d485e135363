"""The environment in which a program, and every Python process under it, is traced or applied."""

import os
from pathlib import Path

from kernelgauge.formats.base import Model
from kernelgauge.runtime.config import ApplyConfigRegistry, TracingConfigRegistry

LAUNCH_VARIABLE = "_KERNELGAUGE_LAUNCH"


class Launch(Model):
    applying: ApplyConfigRegistry | None = None
    tracing: TracingConfigRegistry | None = None
    lock: Path | None = None
    reports: bool = False
    """Each process that saw a call says so when it ends."""


def environment_for(root: Path, launch: Launch) -> dict[str, str]:
    """For a program that takes over this process. Python then runs `startup/sitecustomize.py`."""
    folders = [str(Path(__file__).with_name("startup")), os.environ.get("PYTHONPATH")]
    return {
        **os.environ,
        "PYTHONPATH": os.pathsep.join(filter(None, folders)),
        "FIB_DATASET_PATH": str(root.absolute()),
        "FIB_ENABLE_APPLY": "1" if launch.applying else "0",
        "FIB_ENABLE_TRACING": "1" if launch.tracing else "0",
        "_KERNELGAUGE_REPORTER": str(os.getpid()) if launch.reports else "",
        LAUNCH_VARIABLE: launch.model_dump_json(),
    }
