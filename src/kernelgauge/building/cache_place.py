"""Where the cache lies. This module is quick to import, so that it can come before all others."""

import os
from pathlib import Path

from platformdirs import user_cache_path


def cache_root() -> Path:
    if named := os.environ.get("KERNELGAUGE_CACHE_PATH"):
        return Path(named).expanduser().absolute()
    if shared := os.environ.get("FIB_CACHE_PATH"):
        return Path(shared).expanduser().absolute() / "kernelgauge"
    return user_cache_path("kernelgauge")
