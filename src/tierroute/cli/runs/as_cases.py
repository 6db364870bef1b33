"""`tierroute runs export --as-cases`"""

import json
from collections import Counter
from collections.abc import Callable, Iterable, Iterator
from contextlib import suppress
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import click

from tierroute.benchmarks.cases.from_runs import NO_SUCH_OUTPUT, Labels, Line, Unusable, line_of_call, line_of_run
from tierroute.benchmarks.cases.provenance import caveats_for
from tierroute.benchmarks.cases.recorded_calls import Conversations, RecordedCall
from tierroute.benchmarks.cases.sampling import RunSample
from tierroute.benchmarks.cases.server_threads import BROKEN_THREAD, ServerThreads, previous_reply
from tierroute.benchmarks.cases.warnings import some_of
from tierroute.cli.shared.backend import is_simulated
from tierroute.cli.shared.option_groups import add_options
from tierroute.cli.shared.output_files import require_writable
from tierroute.cli.shared.stored import F
from tierroute.cli.shared.terminal import UNPRINTABLE, say_aside, say_chunks, say_json
from tierroute.router.atomic_write import replacing
from tierroute.router.lifecycle.archive import Archive
from tierroute.router.readers.tables.rows import is_json_lines
from tierroute.schemas.errors import InputError, UnknownRunError
from tierroute.schemas.runs import RunInfo
from tierroute.schemas.spec import suggest

_MOST_CAVEATS = 10
"""An answer that maps ids to values could have one for each id."""
_OPTIONS = (
    click.option("--as-cases", is_flag=True, help="Give labelled cases for `cases`, `compare` and `learn`."),
    click.option("--out", type=click.Path(path_type=Path), metavar="FILE.jsonl", help="Write the cases to this file."),
    click.option("--step", metavar="NAME", help="Label with this step's output, and not the run's."),
    click.option("--field", multiple=True, metavar="NAME", help="Keep only this field. It may be repeated."),
    click.option("--reviewed", is_flag=True, help="Only answers that a review upheld or wrote."),
    click.option("--sample", type=click.IntRange(1), metavar="N", help="A random sample of this many cases."),
    click.option("--seed", type=int, metavar="N", help="Draw another sample.  [default: 0]"),
    click.option("--include-simulated", is_flag=True, help="Take simulated runs too, marked as such."),
)


def as_cases_options(command: F) -> F:
    return add_options(command, _OPTIONS)


@dataclass(frozen=True)
class CaseFlags:
    """The flags that go with `--as-cases`."""

    out: Path | None
    step: str | None
    field: tuple[str, ...]
    reviewed: bool
    sample: int | None
    seed: int | None
    include_simulated: bool

    @classmethod
    def taken_from(cls, flags: dict[str, Any], store: Path | str) -> "CaseFlags | None":
        own = {name: flags.pop(name) for name in cls.__annotations__}
        if not flags.pop("as_cases"):
            if given := [name for name, value in own.items() if value or type(value) is int]:
                raise InputError(f"--{given[0].replace('_', '-')} goes with --as-cases")
            return None
        if own["seed"] is not None and not own["sample"]:
            raise InputError("--seed goes with --sample")
        if out := own["out"]:
            require_writable({"out": out}, [("the store", store)] if isinstance(store, Path) else [])
            if not is_json_lines(out):
                raise InputError(f"--out: the cases are JSON Lines, so end the name in .jsonl, unlike {out.name}")
        return cls(**own)


def export_cases(archive: Archive, infos: Callable[[], Iterable[RunInfo]], flags: CaseFlags, *, as_json: bool) -> None:
    """`infos` lists the runs anew at each call."""
    export = _Export(archive, flags)
    if flags.out:
        with replacing(flags.out) as file:
            file.writelines(_readable(cells) + "\n" for cells in export.cases(infos))
    else:
        say_chunks(json.dumps(cells) + "\n" for cells in export.cases(infos))
    written = export.labellers.total()
    if as_json and flags.out:
        counts = {"cases": written, "usable": export.usable, "skipped": export.skipped}
        say_json({"file": str(flags.out), **counts, "warnings": export.warnings()})
        return
    drawn = f", drawn from {export.usable:,}" if written < export.usable else ""
    say_aside(f"Wrote {written:,} case{'s' * (written != 1)}{f' to {flags.out}' if flags.out else ''}{drawn}.")
    for sentence in [*export.skips(), *export.warnings()]:
        say_aside(sentence)


def _readable(cells: dict[str, Any]) -> str:
    """People search the file and correct its labels, so only what an editor would hide or break at is escaped."""
    return UNPRINTABLE.sub(lambda found: json.dumps(found[0])[1:-1], json.dumps(cells, ensure_ascii=False))


class _Export:
    """Reads one run at a time, and keeps counts."""

    def __init__(self, archive: Archive, flags: CaseFlags) -> None:
        self._archive, self._flags = archive, flags
        self._labels = Labels(step=flags.step, fields=flags.field, reviewed=flags.reviewed)
        self._conversations, self._threads = Conversations(), ServerThreads(archive)
        self._steps: set[str] = set()
        self._names: set[str] = set()
        self._caveats: Counter[str] = Counter()
        self.labellers: Counter[str | None] = Counter()
        self.skipped: Counter[str] = Counter()
        self.usable = 0

    def cases(self, infos: Callable[[], Iterable[RunInfo]]) -> Iterator[dict[str, Any]]:
        self._link_calls(infos())
        usable = self._usable(infos())
        for info, line in self._drawn(usable, self._flags.sample) if self._flags.sample else usable:
            self._names.add(info.name or "(no name)")
            self._caveats.update(line.caveats)
            self.labellers[line.cells["labelled_by"]] += 1
            yield line.cells
        if not self.labellers:
            raise InputError(self._why_none())

    def skips(self) -> list[str]:
        return [f"Skipped {count:,}: {reason}." for reason, count in self.skipped.most_common()]

    def warnings(self) -> list[str]:
        warnings = caveats_for(self.labellers)
        warnings += [f"{count:,} of the runs {caveat}." for caveat, count in self._caveats.most_common(_MOST_CAVEATS)]
        if len(self._names) > 1:
            warnings.append(f"The cases come from {some_of(sorted(self._names))}; --name keeps one.")
        return warnings

    def _link_calls(self, infos: Iterable[RunInfo]) -> None:
        for info in infos:
            with suppress(UnknownRunError):
                if info.kind == "call" and (call := RecordedCall.of(self._archive.journal(info.run_id))):
                    self._threads.add(call)
                    if not previous_reply(call):
                        self._conversations.add(call)

    def _usable(self, infos: Iterable[RunInfo]) -> Iterator[tuple[RunInfo, Line]]:
        for info in infos:
            try:
                line = self._line(info)
            except Unusable as reason:
                self.skipped[str(reason)] += 1
            except UnknownRunError:
                self.skipped["deleted meanwhile"] += 1
            else:
                self.usable += 1
                yield info, line
        if unknown := self._labels.unknown_fields():
            raise InputError(f"no answer has a field {unknown[0]!r}; {suggest(unknown[0], sorted(self._labels.seen))}")

    def _drawn(self, usable: Iterable[tuple[RunInfo, Line]], size: int) -> Iterator[tuple[RunInfo, Line]]:
        """Only ids are held, and the runs that are drawn are read again."""
        sample = RunSample(size, self._flags.seed or 0)
        for info, _ in usable:
            sample.offer(info.run_id)
        for run_id in sample.run_ids:
            with suppress(Unusable, UnknownRunError):  # It was resumed or deleted meanwhile.
                yield (info := self._archive.info(run_id)), self._line(info)

    def _line(self, info: RunInfo) -> Line:
        state = self._archive.state(info.run_id)
        if state.fork:
            raise Unusable("a fork, which repeats another run's message")
        if (simulated := is_simulated(state)) and not self._flags.include_simulated:
            raise Unusable("simulated, which --include-simulated takes too")
        if info.kind != "call":
            self._steps.update(state.outputs)
            return line_of_run(state, self._labels, is_simulated=simulated)
        if (call := RecordedCall.of(state.entries)) is None:
            raise Unusable("a call that failed, or was made without record=True")
        if (call := self._threads.whole(call)) is None:
            raise Unusable(BROKEN_THREAD)
        return line_of_call(call, self._labels, group=self._conversations.of(call), is_simulated=simulated)

    def _why_none(self) -> str:
        step = self._flags.step
        if step and self._steps and step not in self._steps and NO_SUCH_OUTPUT in self.skipped:
            return f"no run has an output of a step {step!r}; {suggest(step, sorted(self._steps))}"
        return " ".join(["no run makes a case.", *self.skips()]) if self.skipped else "no run fits the filters"
