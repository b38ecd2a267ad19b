"""Shards on executors and on a Dask cluster."""

import io
import json
import subprocess
import sys
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pytest

import quantkit
from quantkit.cli.main import run
from quantkit.runtime import remote
from quantkit.runtime.worker import wire
from tests.builder import Net, normal, quantized
from tests.pipeline.test_state import ring_buffer
from tests.processes import endless_model, start, wait_until


class Elsewhere(ThreadPoolExecutor):
    """Records its tasks, and hides the caller's paths from them."""

    def __init__(self):
        super().__init__(2)
        self.tasks = []

    def submit(self, function, task):
        request, contents = wire.receive(io.BytesIO(task))
        self.tasks.append((request, contents))
        for program in request["programs"]:
            program["path"] = "/nowhere/model.tflite"
        return super().submit(function, remote._packed((request, contents)))


@pytest.fixture
def executor():
    with Elsewhere() as threads:
        yield threads


def network():
    net = Net()
    return net.build(net.dense(net("TANH", net.dense(net.input([1, 16]), 16)), 8))


@pytest.mark.parametrize("effort", ["fast", "balanced"])
def test_an_executor_gives_the_same_bytes(executor, effort):
    model, x = network(), normal(100, 16)
    assert quantized(model, x, effort=effort, executor=executor) == quantized(model, x, effort=effort)
    assert {request["job"] for request, _ in executor.tasks} == {"observe", "predict"}


def test_comparison_and_tuning_use_it(executor):
    model, x = network(), normal(100, 16)
    content = quantized(model, x)
    assert quantkit.compare(model, content, x, executor=executor).outputs == quantkit.compare(model, content, x).outputs
    assert sum(len(request["payload"]) for request, _ in executor.tasks) >= 100
    executor.tasks.clear()
    here, there = (quantkit.tune(model, x, min_sqnr=42, effort="fast", executor=e) for e in (None, executor))
    assert here.to_bytes() == there.to_bytes()
    assert len({program["token"] for request, _ in executor.tasks for program in request["programs"]}) > 3


def test_a_large_model_is_not_sent_with_every_shard(executor, monkeypatch):
    monkeypatch.setattr(remote, "_ALWAYS_SENT_BYTES", 0)
    model, x = network(), normal(400, 16)
    assert quantkit.calibrate(model, x, executor=executor).ranges == quantkit.calibrate(model, x).ranges
    assert 1 <= sum(bool(contents) for _, contents in executor.tasks) <= 2


def test_sequences_stay_whole_and_a_stream_stays_here(executor):
    model, x = ring_buffer(), normal(200, 1, 1, 8)
    assert quantkit.calibrate(model, x, executor=executor).ranges == quantkit.calibrate(model, x).ranges
    assert not executor.tasks
    x = x.reshape(40, 5, 1, 1, 8)
    assert quantkit.calibrate(model, x, executor=executor).ranges == quantkit.calibrate(model, x).ranges
    assert [len(sample["calls"]) for request, _ in executor.tasks for sample in request["payload"]] == [5] * 40


def test_a_hang_on_the_executor_becomes_a_message(executor):
    with pytest.raises(quantkit.QuantkitError, match="took over"):
        quantkit.calibrate(endless_model(), normal(4, 4), executor=executor, timeout=0.3)


def test_a_broken_executor_becomes_a_message(executor):
    executor.shutdown()
    with pytest.raises(quantkit.QuantkitError, match="The executor failed"):
        quantkit.calibrate(network(), normal(4, 16), executor=executor)
    with pytest.raises(quantkit.QuantkitError, match=r"must be a concurrent.futures.Executor"):
        quantkit.calibrate(network(), normal(4, 16), executor="cluster")


def test_without_dask_the_message_gives_the_install_command(monkeypatch, capsys):
    monkeypatch.setitem(sys.modules, "distributed", None)
    assert run(["calibrate", "model.tflite", "--data", "x.npy", "-o", "stats", "--scheduler", "127.0.0.1:1"]) == 2
    assert 'pip install ".[dask]"' in capsys.readouterr().err


@pytest.fixture
def cluster(tmp_path):
    """A scheduler, and two workers in processes and folders of their own."""
    distributed = pytest.importorskip("distributed")
    options = {"n_workers": 0, "host": "127.0.0.1", "scheduler_port": 0, "protocol": "tcp://", "processes": False}
    with distributed.LocalCluster(dashboard_address="127.0.0.1:0", **options) as local:
        workers = {}
        try:
            for name in ("first", "second"):
                (tmp_path / name).mkdir()
                flags = ["--name", name, "--nthreads", "1", "--host", "127.0.0.1", "--no-nanny", "--no-dashboard"]
                command = ["-m", "distributed.cli.dask_worker", local.scheduler_address, *flags]
                workers[name] = start(
                    *command, folder=tmp_path / name, stdout=subprocess.DEVNULL, stderr=subprocess.DEVNULL
                )
            wait_until(lambda: len(local.scheduler.workers) == 2)
            yield local, workers
        finally:
            for worker in workers.values():
                worker.kill()
                worker.wait()


def test_a_dask_cluster_that_loses_a_worker_gives_the_same_bytes(cluster, tmp_path, monkeypatch, capsys):
    (local, workers), model, x = cluster, network(), normal(400, 16)
    (tmp_path / "model.tflite").write_bytes(model)
    np.save(tmp_path / "x.npy", x)
    monkeypatch.chdir(tmp_path)
    monkeypatch.setattr(remote, "_ALWAYS_SENT_BYTES", 0)

    def kill_a_busy_worker():
        (state,) = [state for state in local.scheduler.workers.values() if state.name == "first"]
        wait_until(lambda: state.processing and list(tmp_path.glob("first/scratch/quantkit-*/*.tflite")))
        workers["first"].kill()

    with ThreadPoolExecutor(1) as threads:
        killed = threads.submit(kill_a_busy_worker)
        flags = ["--effort", "fast", "--json", "--scheduler", local.scheduler_address]
        assert run(["quantize", "model.tflite", "--data", "x.npy", "-o", "out.tflite", *flags]) == 0
        killed.result()
    assert json.loads(capsys.readouterr().out)["samples"] == 400
    assert len(local.scheduler.workers) == 1
    assert (tmp_path / "out.tflite").read_bytes() == quantized(model, x)
