import os
import shutil
import subprocess
import sys
from pathlib import Path

import pytest
import torch
from making import cli, json_lines

import kernelgauge as kg
from kernelgauge.errors import InputError
from kernelgauge.starter.writing import write_starter

ROOT = Path(__file__).parents[2]
OPERATORS = ["rmsnorm", "fused_add_rmsnorm", "silu_and_mul", "gemm", "fp8_gemm", "gqa_paged_decode"]


def check_verdicts(done, kinds, compiled):
    assert done.returncode == 0, done.stderr
    verdicts = {(t["solution"], t["evaluation"]["status"]) for t in json_lines(done.stdout)}
    right = {(f"{operator}_{kind}", "PASSED") for operator in OPERATORS for kind in kinds}
    right |= {(name, "PASSED") for name in compiled}
    assert verdicts == right | {("rmsnorm_first_block_only", "INCORRECT_NUMERICAL")}


def test_the_demo_runs_from_a_wheel_outside_the_checkout(tmp_path):
    source = tmp_path / "source"
    shutil.copytree(ROOT / "src", source / "src", ignore=shutil.ignore_patterns("*.egg-info"))
    for name in ("pyproject.toml", "README.md", "LICENSE"):
        shutil.copy(ROOT / name, source)
    install = ["install", "--no-deps", "--no-index", "--no-build-isolation", "--target", "site"]
    subprocess.run([sys.executable, "-m", "pip", *install, source], cwd=tmp_path, check=True)
    assert (tmp_path / "site/kernelgauge/py.typed").exists()
    done = subprocess.run(
        [tmp_path / "site/bin/kernelgauge", "demo", "--device", "cpu", "--json", "--output", "out"],
        cwd=tmp_path,
        env=os.environ | {"PYTHONPATH": str(tmp_path / "site")},
        capture_output=True,
        text=True,
    )
    check_verdicts(done, ["pytorch"], ["rmsnorm_cpp", "sampling_pytorch"])
    assert "skipped gemm_triton" in done.stderr
    assert kg.TraceSet.from_path(tmp_path / "out").summary().passed == 12


@pytest.mark.gpu
def test_the_demo_on_a_gpu():
    check_verdicts(
        cli("demo", "--json"),
        ["pytorch", "triton"],
        ["rmsnorm_cuda", "gemm_cublas", "sampling_pytorch"],
    )


def test_triton_is_interpreted_on_the_cpu(tmp_path):
    write_starter(tmp_path, large=False)
    path = tmp_path / "workloads/rmsnorm/rmsnorm_h4096.jsonl"
    path.write_text(path.read_text().splitlines()[0])
    arguments = ("run", tmp_path, "--device", "cpu", "--json", "--solutions", "rmsnorm_triton")
    done = cli(*arguments, env=os.environ | {"TRITON_INTERPRET": "1"})
    assert [trace["evaluation"]["status"] for trace in json_lines(done.stdout)] == ["PASSED"]


def test_the_references_agree_with_torchs_own_attention(tmp_path):
    write_starter(tmp_path, large=False)
    source = (
        kg.TraceSet.from_path(tmp_path).definitions["gqa_paged_decode_h32_kv8_d128_ps1"].reference
    )
    exec(source, scope := {})
    q, (k, v), pages = (
        torch.randn(1, 32, 128),
        torch.randn(2, 9, 1, 8, 128),
        torch.tensor([7, 2, 4]),
    )
    output, _ = scope["run"](q, k, v, torch.tensor([0, 3]), pages, 128**-0.5)
    keys, values = (cache[pages, 0].transpose(0, 1)[None] for cache in (k, v))
    attention = torch.nn.functional.scaled_dot_product_attention
    torch.testing.assert_close(
        output, attention(q[:, :, None], keys, values, enable_gqa=True)[:, :, 0]
    )


def test_a_folder_in_use_is_not_written_into(tmp_path):
    (tmp_path / "mine").touch()
    with pytest.raises(InputError, match="is not empty"):
        write_starter(tmp_path, large=False)
