"""Wait for other ranks."""

import os
import time
from collections.abc import Callable
from typing import Any


def wait_until(ready: Callable[[], Any]) -> None:
    """Yield the core while waiting, since ranks may outnumber cores; sleep once the wait is long."""
    if ready():
        return
    patience = time.monotonic() + 0.05
    while not ready():
        if time.monotonic() < patience:
            os.sched_yield()
        else:
            time.sleep(2e-4)
