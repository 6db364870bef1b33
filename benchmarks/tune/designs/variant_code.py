"""For a router that was built in Python: the source of a function that makes the tuned variant of it."""

from collections.abc import Iterator
from typing import Any

from tierroute.benchmarks.tune.designs.cascades import wiring_of
from tierroute.benchmarks.tune.designs.routers import Built
from tierroute.router.router import Router
from tierroute.schemas.upgrade import Upgrade
from tierroute.steps.values.conversion import to_data


def variant_code(original: Router[Any], tuned: Built) -> str:
    names = ["Edge"] * bool(tuned.origins) + ["Upgrade"] * any(isinstance(v, Upgrade) for v in tuned.changes.values())
    lines = [
        *(["from dataclasses import replace", ""] if tuned.origins else []),
        f"from tierroute import {', '.join([*names, 'variant'])}",
        "",
        "CHANGES = {",
        *(f"    {key!r}: {_code(value)}," for key, value in tuned.changes.items()),
        "}",
        "",
        "",
        "def tuned(router):",
        '    """Give it the router that was tuned."""',
        *(_cascades(original, tuned) if tuned.origins else ()),
        "    return variant(router, CHANGES)",
    ]
    return "\n" + "\n".join(lines) + "\n"


def _cascades(original: Router[Any], tuned: Built) -> Iterator[str]:
    """A variant adds no steps, so the copies are made first."""
    before = {step.name: wiring_of(step) for step in original.workflow.spec.steps}
    yield "    old = {step.name: step for step in router.workflow.spec.steps}"
    yield "    steps = ["
    for step in tuned.router.workflow.spec.steps:
        origin = tuned.origins.get(step.name, step.name)
        changes = {key: value for key, value in wiring_of(step).items() if value != before[origin].get(key)}
        options = ", ".join(f"{key}={_edges(new) if key == 'next' else _code(new)}" for key, new in changes.items())
        yield f"        replace(old[{origin!r}], {options})," if changes else f"        old[{origin!r}],"
    yield "    ]"
    yield "    router = router.with_options(steps=steps)"


def _edges(edges: list[dict[str, Any]]) -> str:
    return f"[{', '.join(_call('Edge', edge) for edge in edges)}]"


def _code(value: Any) -> str:
    if isinstance(value, Upgrade):
        return _call("Upgrade", {"model": value.model, "on": value.on, "effort": value.effort})
    return repr(to_data(value))


def _call(name: str, options: dict[str, Any]) -> str:
    return f"{name}({', '.join(f'{key}={_code(value)}' for key, value in options.items())})"
