"""A case for every op, with an independent reference. Each module here has a family's `CASES`."""

import importlib
import pkgutil

from support.op_cases.kit import Trial, apply, real, reseed

__all__ = ["CASES", "TESTED_ELSEWHERE", "Trial", "apply", "real"]

CASES, TESTED_ELSEWHERE = [], set()
for _module in pkgutil.iter_modules(__path__):
    reseed()
    _family = importlib.import_module(f"{__name__}.{_module.name}")
    CASES += getattr(_family, "CASES", [])
    TESTED_ELSEWHERE |= getattr(_family, "TESTED_ELSEWHERE", set())
