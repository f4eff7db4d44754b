"""Hold data from a file against the form that it must have.

A form is a type or a tuple of types, `[form]` for a list, `{key: form}` for a table, or one of the two classes here.
"""

from dataclasses import dataclass
from typing import Any

NUMBER = (int, float)
LARGEST_NUMBER = 1e40
_SMALLEST_NUMBER = 1e-100


@dataclass(frozen=True)
class Maybe:
    """A key that may be absent or null."""

    form: Any


@dataclass(frozen=True)
class Unbounded:
    """A whole number of any size, with which nothing is computed."""


class Misfit(Exception):
    """Its argument is the path of the part that is wrong, such as .blocks[2].chunk."""


def conformed(value: Any, form: Any, path: str = "") -> Any:
    """A copy without the keys that the form does not know, so that readers meet only what was checked."""
    if isinstance(form, Maybe):
        return None if value is None else conformed(value, form.form, path)
    if isinstance(form, dict) and isinstance(value, dict):
        for key in (key for key, inner in form.items() if key not in value and not isinstance(inner, Maybe)):
            raise Misfit(f"{path}.{key}")
        return {key: conformed(value[key], form[key], f"{path}.{key}") for key in form if key in value}
    if isinstance(form, list) and isinstance(value, list):
        return [conformed(item, form[0], f"{path}[{i}]") for i, item in enumerate(value)]
    if form is int and type(value) is float and value.is_integer():  # some tools write every number with a point
        value = int(value)
    if isinstance(form, Unbounded) and type(value) is int:
        return value
    if type(value) not in (form if isinstance(form, tuple) else (form,)):
        raise Misfit(path)
    if type(value) in NUMBER and value and not _SMALLEST_NUMBER < abs(value) < LARGEST_NUMBER:
        raise Misfit(path)
    return value
