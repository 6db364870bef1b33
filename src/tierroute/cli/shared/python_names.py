"""Finds what an argument such as `app.py:router` or `package.module:name` stands for."""

import importlib
import importlib.util
import re
import sys
from pathlib import Path
from types import ModuleType
from typing import Any

from tierroute.schemas.errors import InputError, describe
from tierroute.schemas.spec import suggest

IN_PYTHON = re.compile(r"(?P<module>.+\.py|[\w.]+):(?P<name>\w+)")


def from_python(spec: str) -> Any:
    """What `file.py:name` or `package.module:name` stands for. It is code, and trusted as such."""
    if not (match := IN_PYTHON.fullmatch(spec)):
        raise InputError(f"{spec!r} must name a function, as in scoring.py:is_right")
    try:
        module = _imported(match["module"])
    except (Exception, SystemExit) as error:
        raise InputError(f"{match['module']} failed to load: {describe(error)}") from error
    if not hasattr(module, match["name"]):
        public = [name for name in vars(module) if not name.startswith("_")]
        raise InputError(f"{match['module']} has no {match['name']!r}; {suggest(match['name'], public)}")
    return getattr(module, match["name"])


def _imported(name: str) -> ModuleType:
    """As Python would run it: a file finds its neighbours, and a module is looked for in this folder too."""
    path = Path(name).absolute()
    sys.path.append(str(path.parent))
    if path.suffix != ".py":
        return importlib.import_module(name)
    unique = f"_tierroute_{path}"
    if unique not in sys.modules:
        spec = importlib.util.spec_from_file_location(unique, path)
        assert spec is not None and spec.loader is not None  # noqa: PT018
        sys.modules[unique] = importlib.util.module_from_spec(spec)
        try:
            spec.loader.exec_module(sys.modules[unique])
        except BaseException:
            del sys.modules[unique]
            raise
    return sys.modules[unique]
