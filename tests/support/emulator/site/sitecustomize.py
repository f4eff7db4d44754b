"""With this folder on PYTHONPATH, each process that asks for a GPU gets the same emulated one."""

import os
import sys
from importlib.abc import MetaPathFinder
from importlib.machinery import PathFinder


class _Finder(MetaPathFinder):
    """The watchdog and the launcher never import the module that it waits for, and so stay light."""

    def find_spec(self, name, path, target=None):
        if name != "shardwright.runtime.cuda.library":
            return None
        spec = PathFinder.find_spec(name, path)
        plain = spec.loader.exec_module
        spec.loader.exec_module = lambda module: (plain(module), _emulate_on_first_use(module))
        return spec


def _emulate_on_first_use(library):
    def install():
        import pytest
        from support.emulator import Emulator

        library.check_installed = lambda: None
        Emulator([os.environ["EMULATED_GPU"].encode()]).install(pytest.MonkeyPatch())

    library.check_installed = install


sys.meta_path.insert(0, _Finder())
