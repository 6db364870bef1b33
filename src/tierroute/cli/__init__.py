"""The `tierroute` command."""

from importlib import import_module
from typing import Any

import click

from tierroute.cli.shared.column_flags import column_remedy
from tierroute.cli.shared.crashes import crashes_shown
from tierroute.cli.shared.terminal import printable
from tierroute.schemas.errors import MissingColumnError, MissingKeyError, TierrouteError

# Each is the function of that name in the module of that name, which is imported only when the command is used.
_SUMMARIES = {
    "audit": "Check answers in production, from sampled reviews and traffic.",
    "calibrate": "Find the cheapest routing that keeps the quality.",
    "cases": "Show the labelled cases in a file or folder.",
    "check": "Validate a workflow, draw it, and price each path.",
    "compare": "Run designs on the same cases, and say which is better.",
    "demo": "Route a few warranty emails, and compare two designs.",
    "forecast": "Estimate what a workflow would cost over many messages.",
    "init": "Copy the warranty-desk example, as a starting point.",
    "learn": "Train a local classifier, for a tier below Haiku.",
    "paths": "Say how chain-like a loop is, from the tools that it called.",
    "probe": "Check, for a few cents, that the API behaves as tierroute assumes.",
    "replay": "Say which recorded call sites could move to a cheaper model.",
    "run": "Route one message, or each row of a table.",
    "runs": "See, answer, resume and remove stored runs.",
    "threshold": "Find a threshold on a score, with a guarantee.",
    "tune": "Find the model and the effort for every step.",
    "worker": "Drive submitted runs, as one of many machines.",
}


class _Refusal(click.ClickException):
    """A fault of the user's, which click prints as one line."""

    exit_code = 2


class _Commands(click.Group):
    """The group of all commands, which imports one only when it is used.

    `commands` holds stand-ins, from which click lists the commands and suggests one for a misspelling.
    """

    def resolve_command(
        self, ctx: click.Context, args: list[str]
    ) -> tuple[str | None, click.Command | None, list[str]]:
        name, _, rest = super().resolve_command(ctx, args)
        return name, _command(name) if name else None, rest

    def invoke(self, ctx: click.Context) -> Any:
        """A fault of the user's gets one line, and no stack trace."""
        typed = [word.rpartition("=")[2] for word in ctx.args]
        try:
            return super().invoke(ctx)
        except TierrouteError as error:
            raise _Refusal(" ".join(printable(f"{error}{_remedy(error, ctx, typed)}").splitlines())) from error


def _remedy(error: TierrouteError, ctx: click.Context, typed: list[str]) -> str:
    if isinstance(error, MissingColumnError) and error.column not in typed:
        return column_remedy(_command(str(ctx.invoked_subcommand)), error.column)
    return ", or try it without one with --simulate" if isinstance(error, MissingKeyError) else ""


def _command(name: str) -> click.Command:
    module = import_module(f"{__name__}.{name}")
    if hasattr(module, "__path__"):  # A command of several modules is a package.
        module = import_module(f"{module.__name__}.command")
    command: click.Command = getattr(module, name)
    return command


@click.group(
    cls=_Commands,
    commands=[click.Command(name, short_help=summary) for name, summary in _SUMMARIES.items()],
    context_settings={"help_option_names": ["-h", "--help"]},
)
@click.version_option(package_name="tierroute")
@click.pass_context
def main(context: click.Context) -> None:
    """Route work across Claude models under hard budgets."""
    if context.invoked_subcommand != "worker":  # It keeps a whole log.
        context.with_resource(crashes_shown())
