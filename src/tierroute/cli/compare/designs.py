"""Turns the arguments of `tierroute compare` into named designs."""

import re
from collections import Counter
from collections.abc import Sequence
from pathlib import Path

from tierroute.benchmarks.compare.inputs import Competitor
from tierroute.benchmarks.compare.saved import saved
from tierroute.benchmarks.compare.trials.variants import variant
from tierroute.cli.shared.backend import BackendFlags
from tierroute.cli.shared.flag_values import settings, text_or_file
from tierroute.cli.shared.loading import connected, load
from tierroute.cli.shared.python_names import IN_PYTHON, from_python
from tierroute.router.router import Router
from tierroute.schemas.errors import InputError
from tierroute.schemas.models import TIERS

_SAVED = re.compile(r"(?P<file>.+\.json)(?::(?P<name>.+))?", re.IGNORECASE)


def designs_named(
    specs: Sequence[str], variants: Sequence[str], backend: BackendFlags | None, *, baselines: bool
) -> dict[str, Competitor]:
    """Variants and baselines are of the last workflow."""
    found = [_design(spec, backend) for spec in specs]
    counts = Counter(name for name, _ in found)
    named = [(spec if counts[name] > 1 else name, design) for spec, (name, design) in zip(specs, found, strict=True)]
    workflows = [(name, design) for name, design in named if isinstance(design, Router)]
    if (variants or baselines) and not workflows:
        raise InputError("--variant and --baselines need a workflow among the designs")
    for name, router in workflows[-1:]:
        named += [(f"{name}[{text}]", variant(router, _changes(text))) for text in variants]
        named += [(f"{name}@{tier}", variant(router, {"*.model": tier})) for tier in (TIERS if baselines else ())]
    seen: Counter[str] = Counter()
    designs = {}
    for name, design in named:
        seen[name] += 1
        designs[name if seen[name] == 1 else f"{name}#{seen[name]}"] = design
    return designs


def file_of(spec: str) -> Path:
    match = _SAVED.fullmatch(spec) or IN_PYTHON.fullmatch(spec)
    return Path(match[1] if match else spec)


def prompt_files(variants: Sequence[str]) -> list[Path]:
    changes = (change for text in variants for change in settings(text, "--variant").items())
    return [Path(value[1:]) for key, value in changes if key.endswith(".prompt") and value.startswith("@")]


def _changes(text: str) -> dict[str, object]:
    return {key: _value_of(key, given) for key, given in settings(text, "--variant").items()}


def _value_of(key: str, given: str) -> object:
    if key.endswith(".tools"):
        return [] if given == "none" else given.split()
    return text_or_file(given) if key.endswith(".prompt") else given


def _design(spec: str, backend: BackendFlags | None) -> tuple[str, Competitor]:
    if match := _SAVED.fullmatch(spec):
        design = saved(match["file"], match["name"])
        return design.name, design
    if match := IN_PYTHON.fullmatch(spec):
        found = from_python(spec)
        return match["name"], connected(found, backend) if isinstance(found, Router) else found
    if spec.endswith(".py"):
        raise InputError(f"name the function or the router in {spec}, as in {spec}:answer")
    return Path(spec).stem, load(Path(spec), backend)
