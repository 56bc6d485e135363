"""Triton's hash of its own files is cached, and is never that of other files."""

import os
import subprocess
import sys

import pytest

SHOW = """from kernelgauge.evaluating.processes.preloading import keep_triton_key
import triton.runtime.cache
keep_triton_key(triton)
print(triton.runtime.cache.triton_key())
"""
STAND_IN = """from pathlib import Path
def triton_key():
    print("hashing")
    return (Path(__file__).parents[1] / "libtriton.so").read_text()
"""


def printed(code, **variables):
    command, environment = [sys.executable, "-c", code], os.environ | variables
    return subprocess.check_output(command, env=environment, text=True).split()


def test_the_cached_key_is_tritons_own(tmp_path):
    pytest.importorskip("triton")
    real = printed("import triton; print(triton.runtime.cache.triton_key())")
    assert [printed(SHOW, KERNELGAUGE_CACHE_PATH=str(tmp_path)) for _ in range(2)] == [real, real]
    assert len([*tmp_path.glob("triton/*")]) == 1


def test_it_is_hashed_again_after_any_change_and_without_a_cache(tmp_path, monkeypatch):
    (tmp_path / "triton/runtime").mkdir(parents=True)
    (tmp_path / "triton/__init__.py").touch()
    (tmp_path / "triton/runtime/cache.py").write_text(STAND_IN)
    (library := tmp_path / "triton/libtriton.so").write_text("old")
    monkeypatch.chdir(tmp_path)
    monkeypatch.setenv("KERNELGAUGE_CACHE_PATH", str(tmp_path / "cache"))
    assert [printed(SHOW), printed(SHOW)] == [["hashing", "old"], ["old"]]

    before = library.stat()  # as in an image, where all files have the same time
    library.write_text("new")
    os.utime(library, ns=(before.st_atime_ns, before.st_mtime_ns))
    assert [printed(SHOW), printed(SHOW)] == [["hashing", "new"], ["new"]]
    assert printed(SHOW, KERNELGAUGE_CACHE_PATH=f"{library}/cache") == ["hashing", "new"]
