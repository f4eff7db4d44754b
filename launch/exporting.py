"""What `shardwright export` does."""

import sys
from pathlib import Path
from typing import Annotated

import typer

from shardwright.graph.errors import ShardwrightError
from shardwright.planner import exports
from shardwright.planner.plan import Plan


def export_plan(file: Path, target: str, output: Path | None) -> None:
    """The text goes to the output or to standard output, and what it leaves out to standard error."""
    exports.check_target(target)
    made = exports.export(Plan.load(file), target)
    if output is None:
        print(made.text, end="")
    elif output.exists() and output.samefile(file):
        raise ShardwrightError(f"-o would replace the plan {file} with its export. Name another file.")
    else:
        try:
            output.write_text(made.text, encoding="utf-8", newline="\n")
        except OSError as error:
            raise ShardwrightError(
                f"cannot write the export to {output}: {error.strerror}. Name a file in a folder that you can write to."
            ) from None
    for note in made.notes:
        print(f"shardwright: {note}", file=sys.stderr)


def export(
    source: Annotated[Path, typer.Argument(help="A plan file.")],
    to: Annotated[str, typer.Option(help="dtensor, jax, mindspore or megatron.")],
    output: Annotated[Path | None, typer.Option("-o", "--output", help="Default: standard output.")] = None,
) -> None:
    """Write a plan for another framework, and name what that framework cannot express."""
    export_plan(source, to, output)
