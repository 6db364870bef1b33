"""`tierroute probe`"""

import math
from collections import Counter
from dataclasses import asdict
from typing import Any

import click

from tierroute.cli.probe.batch_checks import BatchChecks
from tierroute.cli.probe.checks import CHECKS, Finding, findings
from tierroute.cli.probe.session import ProbeSession
from tierroute.cli.shared.backend import BackendFlags, base_url_option, simulate_option
from tierroute.cli.shared.terminal import json_option, one_line, say, say_aside, say_json
from tierroute.router.backend.sdk import default_client
from tierroute.schemas.errors import InputError
from tierroute.schemas.spec import exact
from tierroute.steps.costs.ceiling import dollars

SIMULATED = "SIMULATED: a simulator answered, so this says nothing about the live API."
_COLORS = {"pass": "green", "fail": "red", "skipped": "yellow"}


@click.command()
@click.option("--max-usd", type=float, default=0.10, show_default=True, help="The cap on the whole probe.")
@click.option("--batch-api", is_flag=True, help="Check Message Batches too, which can take an hour or more.")
@click.option("--managed-agents", is_flag=True, help="Check Managed Agents too. One request can pass the cap.")
@simulate_option
@base_url_option
@json_option
def probe(
    max_usd: float, batch_api: bool, managed_agents: bool, simulate: bool, base_url: str | None, as_json: bool
) -> None:
    """Check, for a few cents, that the API behaves as tierroute assumes."""
    if not 0 < max_usd < math.inf:
        raise InputError(f"--max-usd must be a number of dollars over 0, not {max_usd:g}")
    client = _client(backend := BackendFlags(simulate, base_url))
    # Only the host, since a URL can hold a password. The environment may have chosen it.
    server = "the simulator" if simulate else client.base_url.host
    session, found = ProbeSession(client, max_usd), []
    checks = CHECKS | (BatchChecks(session, 0.1 if backend.is_on_this_machine else 10).by_name if batch_api else {})
    if managed_agents:
        from tierroute.cli.probe.managed_checks import ManagedChecks

        checks |= ManagedChecks(session).by_name
    most = dollars(exact(max_usd)) + " and one hosted request" * managed_agents
    say_aside(f"Running {len(checks)} checks against {server}, for at most {most}.")
    for finding in findings(session, checks):
        found.append(finding)
        if not as_json:
            _say_finding(finding, max(map(len, checks)))
    ok = not session.reached_cap and all(finding.status != "fail" for finding in found)
    if as_json:
        spend = {"cost_usd": float(session.cost_usd), "max_usd": max_usd, "reached_cap": session.reached_cap}
        seen = [asdict(finding) for finding in found]
        say_json({"ok": ok, "server": server, "simulated": simulate or session.simulated, **spend, "checks": seen})
    else:
        _say_summary(found, session)
    click.get_current_context().exit(0 if ok else 1)


def _client(backend: BackendFlags) -> Any:
    if not backend.simulate:
        return default_client(base_url=backend.base_url)
    from tierroute.cli.probe.stand_in import stand_in
    from tierroute.testing import Simulator

    return Simulator(respond=stand_in, batch_seconds=0.2).async_client()


def _say_finding(finding: Finding, width: int) -> None:
    name = finding.name.ljust(width)
    say(f"  {finding.status:<7}  {name}  {one_line(finding.seen)}", fg=_COLORS[finding.status])


def _say_summary(found: list[Finding], session: ProbeSession) -> None:
    count = Counter(finding.status for finding in found)
    tally = f"{count['pass']} passed, {count['fail']} failed, {count['skipped']} skipped"
    say(f"\n{tally}, for {dollars(session.cost_usd)}.", bold=True)
    if session.reached_cap:
        say("The cap kept some checks from running. Give a higher --max-usd.", fg="yellow")
    if session.simulated:
        say(SIMULATED, fg="yellow")
