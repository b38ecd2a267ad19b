"""A reader that is dropped half way is closed by the garbage collector: on any thread, and under any lock."""

import threading
from types import SimpleNamespace

from quantkit.data.selection import map_ahead
from quantkit.runtime.pool import DEFAULT_KIND, WorkerPool

# Only a failing test waits this long.
PATIENCE_SECONDS = 10


def test_closing_a_decoder_waits_for_none_of_its_threads():
    started = threading.Event()
    released = threading.Event()
    finished = []

    def decode(row):
        if row:
            started.set()
            released.wait(PATIENCE_SECONDS)
            finished.append(row)

    rows = map_ahead(decode, range(100))
    next(rows)
    assert started.wait(PATIENCE_SECONDS)
    rows.close()
    assert not finished
    released.set()


def test_a_worker_can_come_back_while_its_pool_starts_another(monkeypatch):
    pool = WorkerPool()
    lent = []

    def stream():
        with pool.worker(DEFAULT_KIND) as worker:
            lent.append(worker)
            yield

    def start_worker(*_):
        if lent:
            abandoned.close()
        return SimpleNamespace(alive=True)

    def borrow_two():
        with pool.worker(DEFAULT_KIND), pool.worker(DEFAULT_KIND) as second:
            lent.append(second)

    monkeypatch.setattr("quantkit.runtime.process.borrow", start_worker)
    abandoned = stream()
    next(abandoned)
    thread = threading.Thread(target=borrow_two, daemon=True)
    thread.start()
    thread.join(PATIENCE_SECONDS)
    assert len(lent) == 2 and lent[1] is lent[0]
