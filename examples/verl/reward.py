"""A reward function for verl, from `kernelgauge serve`. Give the trainer:

    custom_reward_function.path=examples/verl/reward.py
    +custom_reward_function.reward_kwargs.url=http://gpus:8000

A sample's `ground_truth` is the text of its KernelBench problem.
"""

import os
import re
import uuid

import httpx

MOST_SPEEDUP = 3


def compute_score(
    data_source, solution_str, ground_truth, extra_info=None, url="http://127.0.0.1:8000"
):
    """0 for a wrong kernel or a decoy, and from 0.5 to 1 for a right one, by its speedup."""
    fenced = re.findall(r"```[^`\n]*\n(.*?)```", solution_str, re.DOTALL)
    blocks = [code for code in fenced if re.search(r"class ModelNew|ModelNew =", code)]
    body = {
        "task_id": uuid.uuid4().hex,
        "reference_code": ground_truth,
        "kernel_code": blocks[-1].encode(errors="replace").decode() if blocks else "",
    }
    token = os.environ.get("KERNELGAUGE_TOKEN")
    headers = {"Authorization": f"Bearer {token}"} if token else {}
    answer = httpx.post(f"{url}/evaluate", json=body, headers=headers, timeout=None)
    result = answer.raise_for_status().json()
    if result["status"] != "completed":  # a score would blame the model for it
        raise RuntimeError(f"the machine or the problem is at fault: {result['error_message']}")
    score = 0.5 + 0.5 * min(result["speedup"] / MOST_SPEEDUP, 1) if result["correctness"] else 0.0
    return {"score": score, "correct": result["correctness"], "speedup": result["speedup"]}
