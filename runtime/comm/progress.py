"""Threads that run collectives beside a rank's compute. Kernels and MPI both let go of Python's lock."""

import threading
from queue import SimpleQueue

import numpy as np

from shardwright.runtime import waiting
from shardwright.runtime.comm.groups import Groups
from shardwright.runtime.cpu.numpy_backend import Task


class ProgressThread:
    """It runs what it is given in order, through groups of its own."""

    def __init__(self, groups: Groups) -> None:
        self.groups, self._queue = groups, SimpleQueue[tuple[Task, threading.Event]]()
        self._error: Exception | None = None
        threading.Thread(target=self._work, name="shardwright collectives", daemon=True).start()

    def _work(self) -> None:
        waiting.go_to_background()
        np.seterr(all="ignore")  # the step reports a result that is not finite
        while True:
            task, done = self._queue.get()
            try:
                if self._error is None:
                    task()
            except Exception as error:
                self._error = error
            del task  # it holds its program's memory
            done.set()

    def start(self, task: Task, done: threading.Event) -> None:
        done.clear()
        self._queue.put((task, done))

    def wait(self, done: threading.Event) -> None:
        waiting.wait_for(done)
        if self._error is not None:
            raise self._error
