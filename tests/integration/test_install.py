"""With no extras, outside the checkout, not activated, and beside files named like our folders."""

import shutil
import sys

import pytest
from support.jobs import ROOT, command

pytestmark = pytest.mark.download


def _copy_of_the_source(folder):
    for name in ["pyproject.toml", "README.md", "LICENSE", *(path.name for path in (ROOT / "shardwright").iterdir())]:
        if (ROOT / name).is_dir() and name != "__pycache__":
            shutil.copytree(ROOT / name, folder / name, ignore=shutil.ignore_patterns("__pycache__"))
        elif (ROOT / name).is_file():
            shutil.copy(ROOT / name, folder / name)
    shutil.copytree(ROOT / "shardwright", folder / "shardwright", True, shutil.ignore_patterns("__pycache__"))


@pytest.mark.slow
def test_carried_wheels_install_with_no_index_and_replace_nothing(tmp_path):
    """The image has an older NumPy. `--target` loses MPI's files, which must give a remedy and no traceback."""
    source, python, bare = tmp_path / "source", tmp_path / "env" / "bin" / "python", {"PYTHONPATH": ""}
    source.mkdir()
    _copy_of_the_source(source)
    command(sys.executable, "-m", "pip", "wheel", "-q", "--wheel-dir", tmp_path / "wheels", source, timeout=400)
    command(sys.executable, "-m", "venv", tmp_path / "env")
    command(python, "-m", "pip", "install", "-q", "--no-compile", "numpy==2.0.*", env=bare)
    offline = (python, "-m", "pip", "install", "-q", "--no-compile", "--no-index", "--find-links", tmp_path / "wheels")
    train, path = (python, "-m", "shardwright", "train", "-n", 2, "--steps", 3), {"PATH": str(tmp_path / "bin")}
    command(*offline, "--target", tmp_path / "target", "shardwright", env=bare)
    done = command(*train, cwd=tmp_path, env=path | {"PYTHONPATH": str(tmp_path / "target")}, expect=2)
    assert "--target loses its library" in done.stderr and "Traceback" not in done.stderr
    command(*offline, "shardwright", env=bare)
    assert "at step 3" in command(*train, cwd=tmp_path, env=bare).stdout
    assert command(python, "-c", "import numpy; print(numpy.__version__)", env=bare).stdout.startswith("2.0.")


@pytest.mark.slow
def test_a_wheel_and_a_git_url_install_and_train(tmp_path):
    source, work, python = tmp_path / "source", tmp_path / "work", tmp_path / "env" / "bin" / "python"
    for folder in (source, work):
        folder.mkdir()
    _copy_of_the_source(source)
    identity = ("-c", "user.name=test", "-c", "user.email=test@example.invalid")
    for words in (("init", "-q"), ("add", "."), (*identity, "commit", "-qm", "Source")):
        command("git", *words, cwd=source)
    command(sys.executable, "-m", "build", "--outdir", tmp_path, source)
    command(sys.executable, "-m", "venv", tmp_path / "env")
    for name in ("launch", "runtime", "graph"):
        (work / f"{name}.py").write_text("raise SystemExit('the wrong module was imported')")
    for requirement in (next(tmp_path.glob("*.whl")), f"git+{source.as_uri()}"):
        command(python, "-m", "pip", "install", "-q", "--no-compile", requirement, timeout=400, env={"PYTHONPATH": ""})
        bare = {"PATH": "/usr/bin:/bin", "HOME": str(tmp_path)}
        done = command(
            python.with_name("shardwright"), "train", "-n", 2, "--steps", 3, cwd=work, env=bare, inherit=False
        )
        assert "Plan for 2 ranks" in done.stdout and "at step 3" in done.stdout
        command(python, "-m", "pip", "uninstall", "-qy", "shardwright", env={"PYTHONPATH": ""})
