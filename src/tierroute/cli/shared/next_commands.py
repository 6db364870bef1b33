"""The commands that take a run further, ready to be pasted into a shell."""

import shlex

import click
from click.core import ParameterSource

from tierroute.cli.shared.loading import shown
from tierroute.schemas.results import LIMIT_SUBTYPES, Failure, Pending
from tierroute.steps.outcomes import can_go_on

NEEDED_FLAGS = "tierroute.needed_flags"
"""Where in click's `meta` a command may leave the flags without which its run cannot go on."""
_LIMIT_FLAGS = dict(zip(LIMIT_SUBTYPES, ("--max-turns", "--max-usd", "--max-tokens", "--max-seconds"), strict=True))


def answering_commands(run_id: str, item: Pending) -> dict[str, str]:
    if item.kind == "batch":
        return {}
    if item.kind == "approval":
        commands = {verb: _command(verb, [run_id, item.id]) for verb in ("approve", "deny")}
    elif item.kind == "question":
        commands = {"reply": _command("reply", [run_id, item.id, "TEXT"])}
    else:
        commands = {
            "if done": _command("resolve", [run_id, item.id], "--happened"),
            "if not": _command("resolve", [run_id, item.id], "--not-happened"),
        }
    return {label: command for label, command in commands.items() if command}


def resuming_command(failure: Failure) -> str | None:
    if flag := _LIMIT_FLAGS.get(failure.subtype):
        return _command("resume", [failure.run_id], flag, "N")
    return _command("resume", [failure.run_id]) if can_go_on(failure) else None


def _command(verb: str, arguments: list[str], *flags: str) -> str | None:
    """`None` under a command that keeps no store."""
    context = click.get_current_context(silent=True)
    if context is None or "store" not in context.params:
        return None
    options = [*flags, *context.meta.get(NEEDED_FLAGS, ["--base-url", "URL"] if context.params.get("base_url") else [])]
    if context.get_parameter_source("store") is ParameterSource.COMMANDLINE:
        options += ["--store", shown(context.params["store"])]
    words = [*options, "--", *arguments] if arguments[0].startswith("-") else [*arguments, *options]
    return shlex.join(["tierroute", "runs", verb, *words])
