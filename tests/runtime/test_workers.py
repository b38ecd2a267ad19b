"""A runtime that aborts or hangs takes only its worker with it."""

import _thread
import signal
import sys
import threading
import time
from concurrent.futures import ThreadPoolExecutor
from dataclasses import replace
from pathlib import Path

import numpy as np
import pytest

import quantkit
from quantkit.formats.exporter import model_bytes
from quantkit.formats.programs import export_program
from quantkit.graph.model import Quantization
from quantkit.kernels.affine import Affine
from quantkit.runtime import process
from quantkit.runtime.program import Call, Sample
from quantkit.runtime.runner import Runner, map_in_order, shards_of
from tests.builder import Net, load, normal, quantized
from tests.processes import endless_model

ABORTED = "exited with status" if sys.platform == "win32" else "SIGABRT"


def adder():
    net = Net()
    return net.build(net("ADD", net.input([1, 4]), net.normal(4)))


def test_an_abort_becomes_a_message_and_the_next_run_works():
    model, x = adder(), normal(4, 4)
    aborting = load(quantized(model, x))
    next(op for op in aborting.ops() if op.kind == "ADD").output.quantization = Quantization.of(Affine("int8", 1e-9, 0))
    with pytest.raises(quantkit.QuantkitError, match=f"cannot run.*{ABORTED}"):
        quantkit.compare(model, model_bytes(aborting), x)
    assert quantkit.compare(model, quantized(model, x), x).sqnr_db > 30


@pytest.mark.parametrize("options", [{"data": normal(100, 4), "jobs": 2}, {"scheme": "dynamic"}], ids=len)
def test_an_endless_loop_becomes_a_message(options):
    quantized(adder(), normal(4, 4))  # The worker that hangs has then been used before.
    with pytest.raises(quantkit.QuantkitError, match=r"took over 0\.3 s.*`timeout=...`"):
        quantkit.quantize(endless_model(), timeout=0.3, **options)


def test_an_idle_worker_that_died_is_replaced():
    x = normal(4, 4)
    expected = quantized(adder(), x)
    for worker in process._idle:
        worker.kill()
    assert quantized(adder(), x) == expected


def test_an_error_in_the_users_loader_is_theirs_to_see():
    def loader():
        yield from np.ones((40, 1, 4), np.float32)
        raise KeyError("mine")

    with pytest.raises(KeyError, match="mine"):
        quantkit.quantize(adder(), loader)


def test_a_signal_that_wakes_no_thread_still_ends_the_wait():
    noticed = threading.Event()

    def work(_):
        time.sleep(0.1)
        _thread.interrupt_main()  # This marks the signal as pending, and interrupts no system call.
        return noticed.wait(20)

    before = signal.signal(signal.SIGINT, lambda *_: noticed.set())
    try:
        with ThreadPoolExecutor(1) as threads:
            assert list(map_in_order(threads, 1, work, [None])) == [True]
    finally:
        signal.signal(signal.SIGINT, before)


@pytest.mark.skipif(sys.platform != "linux", reason="It reads the worker's mapped files from /proc.")
def test_a_discarded_model_leaves_the_workers_memory():
    with Runner(jobs=1) as runner:
        program = export_program(load(adder()), runner, "the model")
        list(runner.predict([program], [Sample((Call(0, (normal(1, 4),)),))]))
        (worker,) = runner._pool._workers
        mapped = Path(f"/proc/{worker._process.pid}/maps")
        assert program.path in mapped.read_text()
        runner.discard(program)
        assert program.path not in mapped.read_text()


def test_arithmetic_on_a_second_thread_keeps_the_callers_handling_of_overflows():
    started = threading.Event()

    def overflowing():
        started.set()
        return np.geterr()["over"], threading.current_thread()

    with Runner(jobs=2) as runner, np.errstate(over="ignore"):
        waited, (handling, thread) = runner.together(lambda: started.wait(60), overflowing)
    assert waited and handling == "ignore" and thread is not threading.current_thread()


def test_arithmetic_does_not_wait_for_a_thread_that_is_busy():
    released = threading.Event()
    with Runner(jobs=2) as runner:
        for _ in range(2):
            runner._threads.submit(released.wait, 60)
        threads = runner.together(threading.current_thread, threading.current_thread)
        released.set()
    assert set(threads) == {threading.current_thread()}


def test_only_a_model_whose_calls_outlast_a_message_shares_out_a_few_samples():
    samples = [Sample((Call(0, (row,)),)) for row in normal(20, 1, 4)]
    with Runner(jobs=1) as runner:
        small = export_program(load(adder()), runner, "the model")
    assert [len(shard) for shard in shards_of(samples, small)] == [16, 4]
    assert [len(shard) for shard in shards_of(samples[:4], replace(small, values=10**7))] == [1, 1, 1, 1]
