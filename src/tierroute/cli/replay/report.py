"""A replay's report, for the terminal."""

from collections import Counter

from tierroute.benchmarks.replay.api import ReplayReport
from tierroute.benchmarks.replay.verdicts import MONTH_DAYS, ModelReport, SiteReport
from tierroute.cli.shared.terminal import moment, one_line, say, say_field, say_simulated, say_table
from tierroute.steps.costs.ceiling import dollars

_DECISIONS = {"keep": "keep it", "too_few_calls": "too few calls", "undecided": "cannot be decided"}
_COLUMNS = ("model", "calls", "conversations", "agrees", "points beside its own", "saves a month")
_PROBLEMS_SHOWN = 3


def show_report(report: ReplayReport) -> None:
    if report.simulated:
        say_simulated()
    say(_headline(report), bold=True)
    for site in report.sites:
        _show_site(site)
    period = f"{moment(report.first_call)} to {moment(report.last_call)} UTC"
    say(f"\nA month is {MONTH_DAYS} days at the rate of the {_count(report.days, 'day')} from {period}.")
    judged = f", and the judge {dollars(report.judge_usd)}" if report.judge_usd else ""
    say(f"The replays cost {dollars(report.cost_usd)}{judged}.")
    for reason, count in report.left_out.items():
        say(f"Left out {_count(count, 'call')}: {reason}.")
    for warning in report.warnings:
        say(one_line(warning), fg="yellow")


def _headline(report: ReplayReport) -> str:
    if not (moving := sum(site.decision == "move" for site in report.sites)):
        return "No call site is shown to be able to move down."
    sites = _count(len(report.sites), "call site")
    return f"{moving:,} of {sites} could move down, and save about {_money(report.monthly_saving_usd)} a month."


def _show_site(site: SiteReport) -> None:
    decision = f"move to {site.move_to}" if site.move_to else _DECISIONS[site.decision]
    say("\n" + one_line(f"{site.name}, on {site.model}: {decision}"), bold=True)
    say_field("why", site.reason)
    say_field("volume", f"{_count(site.calls, 'call')}, about {_money(site.monthly_usd)} a month")
    for reason, count in site.skipped.items():
        say_field("skipped", f"{count:,}: {reason}")
    if any(each.calls for each in site.models):
        say_table(_COLUMNS, map(_row, site.models), align="<>>>>>")
    for each in site.models:
        for problem, count in Counter(each.problems).most_common(_PROBLEMS_SHOWN):
            say_field("failed", f"{each.model}, {_count(count, 'call')}: {one_line(problem):.300}")
        if each.disagreed and each.verdict:
            say_field("differs", f"{each.model}, as in {each.disagreed[0]}", wrap=False)


def _row(report: ModelReport) -> list[str]:
    agrees = difference = saving = "-"
    if report.agreement is not None and report.agreement_interval:
        agrees = "{:.0%} ({:.0%} to {:.0%})".format(report.agreement, *report.agreement_interval)
    if report.difference is not None and report.interval:
        difference = "{:+.1f} ({:+.1f} to {:+.1f})".format(*(100 * x for x in (report.difference, *report.interval)))
    if report.monthly_saving_usd is not None:
        saving = _money(report.monthly_saving_usd)
    if len(ends := dict.fromkeys(map(_money, report.monthly_saving_interval or ()))) > 1:
        saving += " ({} to {})".format(*ends)
    return [report.model, f"{report.calls:,}", f"{report.conversations:,}", agrees, difference, saving]


def _money(usd: float) -> str:
    return f"{'-' * (usd < 0)}${abs(usd):,.{0 if abs(usd) >= 100 else 2}f}"


def _count(number: int, thing: str) -> str:
    return f"{number:,} {thing}{'s' * (number != 1)}"
