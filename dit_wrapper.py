"""`wrapper`, under a name that no file of the user's is likely to hide. `python -m dit_wrapper` is the command."""

import importlib
import importlib.abc
import importlib.util
import sys
from importlib.machinery import ModuleSpec
from pathlib import Path
from types import ModuleType
from typing import TYPE_CHECKING

if TYPE_CHECKING:
    from wrapper import *  # noqa: F403

_PACKAGE = Path(__file__).resolve().with_name("wrapper") / "__init__.py"


class _SameModules(importlib.abc.MetaPathFinder, importlib.abc.Loader):
    """Makes `dit_wrapper.x` the module `wrapper.x`, and not a second copy of it."""

    def find_spec(self, name: str, *_: object, **__: object) -> ModuleSpec | None:
        is_ours = name.startswith("dit_wrapper.") and importlib.util.find_spec(name.removeprefix("dit_"))
        return ModuleSpec(name, self) if is_ours else None

    def exec_module(self, module: ModuleType) -> None:
        sys.modules[module.__name__] = importlib.import_module(module.__name__.removeprefix("dit_"))


def _is_hidden() -> bool:
    spec = sys.modules["wrapper"].__spec__ if "wrapper" in sys.modules else importlib.util.find_spec("wrapper")
    return spec is None or spec.origin is None or Path(spec.origin).resolve() != _PACKAGE


if __name__ == "__main__":
    sys.exit(importlib.import_module("dit_wrapper.cli.main").main())
elif _is_hidden():  # The package's imports are relative, so it works under any name.
    _spec = importlib.util.spec_from_file_location(__name__, _PACKAGE)
    assert _spec is not None and _spec.loader is not None
    sys.modules[__name__] = importlib.util.module_from_spec(_spec)
    _spec.loader.exec_module(sys.modules[__name__])
else:
    sys.meta_path.insert(0, _SameModules())
    sys.modules[__name__] = importlib.import_module("wrapper")
