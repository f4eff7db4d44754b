"""The fenced blocks of the docs. `tests/docs/README.md` gives the conventions."""

import re
import shlex
import textwrap
from pathlib import Path
from typing import NamedTuple

ROOT = Path(__file__).resolve().parents[2]
PAGES = [ROOT / "README.md", *sorted((ROOT / "docs").glob("*.md"))]

_LANGUAGES = ("sh", "python", "toml", "json", "text")
_NEEDS = ("slurm", "hosts", "gpu")
_FENCE = re.compile(r"^(?P<fence> *(?:```+|~~~+))(?P<info>[^\n`]*)\n(?P<text>.*?)^(?P=fence)$", re.M | re.S)
_UPKEEP = re.compile(r"(python -m )?(pip install|pytest)\b|make\b|(python|shardwright run -n \d+) benchmarks/")


class Block(NamedTuple):
    where: str
    language: str
    text: str
    needs: str | None = None
    file: str | None = None
    quotes: str | None = None

    @property
    def runs(self):
        return self.language in ("sh", "python") and not (self.needs or self.file or self.quotes)

    @property
    def lines(self):
        """Of a shell block, with continued lines joined."""
        return self.text.replace("\\\n", " ").splitlines()


def is_upkeep(line):
    """Whether a command installs, tests or benchmarks."""
    return bool(_UPKEEP.match(line))


def words_of(line):
    """Up to the end of the line's first command."""
    lexer = shlex.shlex(line, posix=True, punctuation_chars=True)
    lexer.whitespace_split = True
    words = list(lexer)
    return words[: next((i for i, word in enumerate(words) if set(word) <= set("|&;<>")), None)]


def prose_of(page):
    return _FENCE.sub("", page.read_text(encoding="utf-8"))


def blocks_of(page):
    text, blocks = page.read_text(encoding="utf-8"), []
    assert not re.search(r"^ *(```|~~~)", prose_of(page), re.M), f"{page.name} has a fence that is not closed"
    for found in _FENCE.finditer(text):
        line = text.count("\n", 0, found.start()) + 1
        where, (language, *words) = f"{page.name}:{line}", found["info"].split() or ["text"]
        marks = dict(word.partition("=")[::2] for word in words)
        assert language in _LANGUAGES, f"{where}: the language must be one of {_LANGUAGES}"
        assert marks.keys() <= {"needs", "file", "from"} and all(marks.values()), f"{where}: unknown marks {words}"
        assert marks.get("needs") in (None, *_NEEDS), f"{where}: needs must be one of {_NEEDS}"
        blocks.append(
            Block(where, language, textwrap.dedent(found["text"]), *map(marks.get, ("needs", "file", "from")))
        )
    return blocks
