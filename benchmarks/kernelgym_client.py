"""Does KernelGYM's own client, unedited, get its rewards from `kernelgauge serve`?

    python benchmarks/kernelgym_client.py KERNELGYM

It needs Ray, and a GPU or TRITON_INTERPRET=1. Of verl, the client uses only a rate limiter, for
which this has a stand-in. Exits 1 if a reward is not as expected.
"""

import asyncio
import runpy
import sys
import tempfile
import types
from pathlib import Path

import ray
import torch
from served import Served
from targets import report

from kernelgauge.evaluating.cluster.joining import connection

PROBLEM = """import torch
class Model(torch.nn.Module):
    def forward(self, x): return x.relu()
def get_inputs(): return [torch.randn(4096)]
def get_init_inputs(): return []
"""
KERNEL = """import torch, triton, triton.language as tl
@triton.jit
def rectify(x, y):
    at = tl.arange(0, 4096)
    tl.store(y + at, tl.maximum(tl.load(x + at), {}))
class ModelNew(torch.nn.Module):
    def forward(self, x):
        rectify[(1,)](x, y := torch.empty_like(x))
        return y
"""
# Each kernel, and whether the client should see it as compiled, as right and as a decoy.
CANDIDATES = {
    "right": (KERNEL.format(0), (True, True, False)),
    "wrong": (KERNEL.format(1), (True, False, False)),
    "lacks an import": ("import tilelang\n" + KERNEL.format(0), (False, False, False)),
}
WRAPPER = {"a wrapper": ("class ModelNew(Model): pass", (False, False, True))}


@ray.remote
class Unlimited:
    def __init__(self, rate): ...
    def acquire(self): ...
    def release(self): ...


class Options(dict):
    __getattr__ = dict.get


def client_for(checkout, url):
    limiter = types.SimpleNamespace(TokenBucketWorker=Unlimited)
    sys.modules |= dict.fromkeys(("verl", "verl.tools", "verl.tools.sandbox_fusion_tools"), limiter)
    names = runpy.run_path(checkout / "drkernel/kernel/rewards/reward_client.py")
    counts = dict.fromkeys(("max_retries", "rate_limit", "max_concurrent"), 4)
    options = types.SimpleNamespace(
        server_url=url,
        timeout=120,
        acquire_timeout=60,
        reward_func_name="calculate_reward_speedup",
        init_correct_weight=0.5,
        init_performance_weight=0.5,
        speedup_eps=0.01,
        speedup_reward_lower_bound=0,
        speedup_reward_upper_bound=3,
        reward_policy=Options(penalties=Options(penalty_score=-1)),
        coverage_reward=Options(enable=True, weight=0.5, reward_type="time_coverage"),
        **counts,
    )
    return names["KernelRewardClient"](reward_config=options)


def main():
    candidates = CANDIDATES | (WRAPPER if torch.cuda.is_available() else {})
    tasks = [{"reference_code": PROBLEM, "kernel_code": code} for code, _ in candidates.values()]
    with (
        tempfile.TemporaryDirectory() as scratch,
        Served(None, Path(scratch, "tasks")) as server,
        connection(None),
    ):
        client = client_for(Path(sys.argv[1]), server.url)
        rewards = asyncio.run(client.compute_batch_rewards(tasks))
    targets = {}
    for (name, (_, wanted)), found in zip(candidates.items(), rewards, strict=True):
        seen = found["compiled"], found["correctness"], found.get("decoy_kernel")
        targets[f"{name}: {found['status']}, with a reward of {found['reward']:.2f}"] = (
            seen == wanted
        )
    return report(targets)


if __name__ == "__main__":
    sys.exit(main())
