"""What a Ray actor runs, on a GPU and without Ray."""

import pytest
from making import dataset

import kernelgauge as kg
from kernelgauge.evaluating.cluster.actor import Actor
from kernelgauge.evaluating.plan import select


@pytest.mark.gpu
def test_it_judges_on_the_gpu_that_it_is_given(tmp_path, monkeypatch):
    monkeypatch.setenv("CUDA_VISIBLE_DEVICES", "0")
    actor = Actor()
    hello, _ = actor.start("node/cuda:0", on_gpu=True, version=kg.__version__)
    found = actor.evaluate(*select(dataset(tmp_path), kg.BenchmarkConfig(), 0)).evaluation
    assert found.environment == hello.environment and found.kernelgauge.measurement.device


def test_it_refuses_another_version_and_a_gpu_that_is_not_its_own(monkeypatch):
    monkeypatch.setenv("CUDA_VISIBLE_DEVICES", "0,1")
    for version, words in (("0.0", "install 0.0 there"), (kg.__version__, "no GPU of its own")):
        with pytest.raises(kg.KernelgaugeError, match=words):
            Actor().start("node/cuda:0", on_gpu=True, version=version)
