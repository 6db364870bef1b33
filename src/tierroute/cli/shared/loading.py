"""Gets a router from a workflow file or from Python, connected as the command's flags ask."""

from pathlib import Path
from typing import Any

import click
import platformdirs
from click.core import ParameterSource

from tierroute.cli.shared.backend import BackendFlags
from tierroute.cli.shared.python_names import IN_PYTHON, from_python
from tierroute.cli.shared.terminal import prints_aside
from tierroute.router.backend.sdk import default_client
from tierroute.router.router import Router
from tierroute.router.store.access import is_address, is_in_memory
from tierroute.router.store.postgres.url import without_password
from tierroute.schemas.errors import InputError
from tierroute.schemas.models import Model

Place = Path | str
"""Where a store is: a file, or a URL, which is printed only through `shown`."""


def _place(given: Place) -> Place:
    return given if is_address(given) else Path(given)


def shown(store: Place) -> str:
    return without_password(store) if isinstance(store, str) else str(store.expanduser().absolute())


flow_argument = click.argument("flow", type=click.Path(path_type=Path))
store_option = click.option(
    "--store",
    type=_place,
    metavar="PATH|URL",
    envvar="TIERROUTE_STORE",
    show_envvar=True,
    default=lambda: platformdirs.user_data_path("tierroute", appauthor=False) / "runs.db",
    help="The SQLite file or postgresql:// URL that keeps the runs. By default, a file in your user data folder.",
)


def load(flow: Path, backend: BackendFlags | None, **options: Any) -> Router[Any]:
    """With no backend, the router can be looked at but is connected to nothing."""
    router = (_from_python if IN_PYTHON.fullmatch(str(flow)) else _from_file)(flow, backend, options)
    if backend:  # Not the URL itself, which can hold a password.
        launch = {"flow": from_anywhere(flow), "simulate": backend.simulate, "base_url": bool(backend.base_url)}
        router = router.with_options(launch=launch)
    return router


def file_of_flow(flow: Path) -> Path | None:
    """`None` for `package.module:router`, which Python finds."""
    if match := IN_PYTHON.fullmatch(str(flow)):
        return Path(match["module"]) if match["module"].endswith(".py") else None
    return flow


def from_anywhere(flow: Path) -> str:
    return str(flow.absolute() if file_of_flow(flow) else flow)


def _from_python(flow: Path, backend: BackendFlags | None, options: dict[str, Any]) -> Router[Any]:
    with prints_aside():
        router = from_python(str(flow))
    if not isinstance(router, Router):
        raise InputError(f"{flow} must be a Router, and is a {type(router).__name__}")
    # In the default store, its runs would get past the quotas that its own has counted, and no worker would find them.
    is_default = click.get_current_context().get_parameter_source("store") is ParameterSource.DEFAULT
    if isinstance(options.get("store"), Path) and is_default and not is_in_memory(router.setup.store):
        raise InputError(f"{flow} has a store of its own; name that, or another, with --store")
    return connected(router.with_options(**options), backend)


def _from_file(flow: Path, backend: BackendFlags | None, options: dict[str, Any]) -> Router[Any]:
    if flow.suffix == ".py":
        raise InputError(f"name the router in {flow}, as in {flow}:router")
    from tierroute.router.loader.workflow_file import WorkflowFile

    with prints_aside():
        file = WorkflowFile(flow, Router)
    if client := client_for(backend, file.stand_in, file.model_rows):
        options["client"] = client
    router = file.build(**options)
    if "client" in options:
        _require_one_client(router)
    return router


def connected(router: Router[Any], backend: BackendFlags | None) -> Router[Any]:
    """A router that was built in Python, with the client that the flags ask for in place of its own."""
    rows = [row for member in router.setup.agents for row in member.workflow.spec.model_table]
    if client := client_for(backend, None, rows):
        router = router.with_options(client=client)
        _require_one_client(router)
    return router


def client_for(backend: BackendFlags | None, stand_in: Any, model_rows: list[Model]) -> Any:
    if backend and backend.simulate:
        from tierroute.testing.workflow_file import stand_in_client

        return stand_in_client(stand_in, model_rows)
    return default_client(base_url=backend.base_url) if backend and backend.base_url else None


def _require_one_client(router: Router[Any]) -> None:
    """Under --simulate nothing may reach the API, not even through a subagent."""
    if subagent := router.setup.subagent_with_own_client:
        raise InputError(f"the subagent {subagent} has its own client, which this flag cannot replace")
