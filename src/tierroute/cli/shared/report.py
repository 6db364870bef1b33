"""Shows one run: where it went and why, what each step cost, and how it ended."""

from collections.abc import Sequence
from decimal import Decimal
from typing import Any

from tierroute.cli.shared.next_commands import answering_commands, resuming_command
from tierroute.cli.shared.terminal import moment, say, say_field, say_json, say_simulated, say_table
from tierroute.schemas.money import exact_arithmetic
from tierroute.schemas.results import Judgement, Pending, ReceiptLine, Result, ToolCall, Usage
from tierroute.steps.values.conversion import to_data_with_gaps
from tierroute.steps.values.json_data import as_text, to_json

INTERRUPTED = 130


def exit_code_of(*subtypes: str) -> int:
    """A failure outranks a pause."""
    if {*subtypes} - {"success", "paused"}:
        return 1
    return 3 if "paused" in subtypes else 0


def report(result: Result[Any], *, simulate: bool, as_json: bool, names_run: bool = False) -> None:
    """Under --simulate, even a run that called no model is marked as simulated."""
    simulated = simulate or result.simulated
    if as_json:
        say_json(to_data_with_gaps(result) | {"simulated": simulated})
        return
    if simulated:
        say_simulated()
    if names_run:
        say_field("run", result.run_id, wrap=False)
    show_result(result)


def show_result(result: Result[Any]) -> None:
    say_field("path", " -> ".join(result.path))
    for edge in result.edges:
        if edge.to and edge.why != "always":
            say_field("why", f"{edge.step} -> {edge.to}: {edge.why}")
    for error in result.recovered:
        say_field("recovered", f"{error.step}: {error.subtype}: {error.reason}")
    for step, agreement in result.agreement.items():
        say_field("agreement", f"{step}: {agreement:.3g}")
    for review in result.reviews:
        say_field("review", f"{verdict_text(review)}: {review.feedback}")
    for write in result.writes:
        say_field("write", f"{write.call.name}: {write.status}")
    for write in result.inherited_writes:
        say_field("inherited", f"{call_text(write.call)}: {write.status} in a related run")
    for skipped in result.skipped_writes:
        say_field("skipped", f"{call_text(skipped.call)}: not made again, as the same write was made before")
    for denial in result.permission_denials:
        say_field("denied", f"{denial.call.name} in {denial.step}: {denial.reason}")
    show_ending(result)
    show_receipt(result.receipt)


def show_ending(result: Result[Any]) -> None:
    for proposal in result.proposals:
        say_field("proposal", f"{proposal.status}: {call_text(proposal.call)}")
    if result.subtype == "success":
        say_field("output", _readable(to_data_with_gaps(result.output)))
    elif result.subtype == "paused":
        for item in result.pending:
            _show_pending(result.run_id, item)
    else:
        say_field("failed", f"{result.subtype} in {result.step}: {result.reason}")
        if command := resuming_command(result):
            say_field("resume", command, wrap=False)


@exact_arithmetic
def show_receipt(receipt: Sequence[ReceiptLine]) -> None:
    if receipt:
        usage, cost = (
            sum((line.usage for line in receipt), Usage()),
            sum((line.cost_usd for line in receipt), Decimal(0)),
        )
        total = ["total", "", "", "", f"{usage.cache_hit_rate:.0%}", "", f"${cost:.6f}"]
        header = ["step", "model", "calls", "tokens in", "cached", "out", "cost"]
        say()
        say_table(header, [*map(_receipt_row, receipt), total], align="<<>>>>>")
    for line in receipt:
        if line.runtime_usd:
            say(f"  Of the cost of {line.step}, ${line.runtime_usd:.6f} is for the time that its session ran.")
        if line.overshoot_usd:
            say(f"  Of the cost of {line.step}, ${line.overshoot_usd:.6f} was past a budget or a quota.", fg="yellow")


def call_text(call: ToolCall) -> str:
    return f"{call.name} {to_json(call.arguments)}"


def verdict_text(review: Judgement) -> str:
    return review.verdict + " (by a fallback model)" * review.by_fallback


def _show_pending(run_id: str, item: Pending) -> None:
    say_field("paused", _awaited(item))
    say_field("id", item.id)
    if item.expires_at:
        say_field("expires", f"{moment(item.expires_at)} UTC, into a denial")
    for label, command in answering_commands(run_id, item).items():
        say_field(label, command, wrap=False)


def _readable(data: Any) -> str:
    if isinstance(data, dict):
        return "\n".join(f"{name}: {as_text(value)}" for name, value in data.items() if value is not None)
    return as_text(data)


def _awaited(item: Pending) -> str:
    subject = call_text(item.call) if item.call else item.question or "a model's reply"
    return f"{item.kind}: {subject}" + (f"\n{item.step}: {item.reason}" if item.reason else "")


def _receipt_row(line: ReceiptLine) -> list[str]:
    counts = {"unconfirmed": line.unconfirmed_calls, "discarded": line.discarded_calls}
    of_them = ", ".join(f"{count} {what}" for what, count in counts.items() if count)
    tokens = [f"{line.usage.prompt_tokens:,}", f"{line.cache_hit_rate:.0%}", f"{line.usage.output_tokens:,}"]
    model = f"{line.model} (for {line.in_place_of})" if line.in_place_of else line.model
    return [
        line.step,
        model,
        f"{line.calls} ({of_them})" if of_them else str(line.calls),
        *tokens,
        f"${line.cost_usd:.6f}",
    ]
