"""Exceptions. They are for misuse and broken storage: a run that goes wrong returns a result instead."""

import pickle
from contextlib import suppress
from typing import TYPE_CHECKING, Any, Literal

if TYPE_CHECKING:  # `tierroute --help` loads this module, and has no use for pydantic.
    from pydantic import ValidationError

OptionPath = tuple[str | int, ...]
ToolErrorKind = Literal["not_found", "not_allowed", "error"]


class TierrouteError(Exception):
    """The base of every exception that tierroute raises."""


class WorkflowError(TierrouteError):
    """A workflow cannot be built as written.

    `option` is the path to the fault within `step`, or within the workflow when no step is named.
    `location` is `file:line`, when the workflow came from a file.
    """

    def __init__(self, problem: str, *, step: str | None = None, option: OptionPath = ()) -> None:
        super().__init__(problem)
        self.problem = problem
        self.step = step
        self.option = option
        self.location: str | None = None

    def __str__(self) -> str:
        parts = [self.location, self.step and f"step {self.step!r}", self.problem]
        return ": ".join(part for part in parts if part)


class InputError(TierrouteError):
    """What was passed to a run cannot be used. Nothing was sent or stored."""


class MissingKeyError(TierrouteError):
    """No client was given, and the anthropic SDK found no credentials."""


class MissingColumnError(InputError):
    """A table lacks a column that is needed. It may be sound, and have the column under another name."""

    def __init__(self, message: str, *, column: str = "") -> None:
        super().__init__(message)
        self.column = column


class UnknownRunError(TierrouteError):
    """The store has no run with this id."""


class RunBusyError(TierrouteError):
    """Another worker is driving this run."""


class LeaseLostError(RunBusyError):
    """This worker stood still for longer than its lease. It has stopped, and the run can be resumed."""


class StoreError(TierrouteError):
    """The store cannot be read or written. A run stops at once, and can be resumed when the store is mended."""


class StaleRecordingError(TierrouteError):
    """A replay came to a request that its recording has no reply for. Nothing was sent."""


class DispatchError(TierrouteError):
    """Temporal cannot be used. If `run_id` is set, that run is stored, and `Dispatcher.resume` hands it over."""

    def __init__(self, message: str, *, run_id: str | None = None) -> None:
        super().__init__(message)
        self.run_id = run_id


class RunFailedError(TierrouteError):
    """`unwrap()` was called on a result that is not a success. `result` is that `Failure` or `Paused`."""

    def __init__(self, *args: object, result: Any = None) -> None:
        super().__init__(*args)
        self.result = result

    def __reduce__(self) -> tuple[Any, ...]:
        """An output's class may be local, or a workflow file's. Where it cannot be had, the copy has JSON data."""
        from pydantic_core import to_jsonable_python

        state, pickled = dict(vars(self)), {}
        if self.result is not None:
            for step, output in self.result.outputs.items():
                with suppress(Exception):
                    pickled[step] = pickle.dumps(output)
            as_data = to_jsonable_python(self.result.outputs, bytes_mode="base64", fallback=repr)
            state["result"] = self.result.model_copy(update={"outputs": as_data})
        return type(self), self.args, state | {"_pickled_outputs": pickled}

    def __setstate__(self, state: dict[str, Any] | None) -> None:
        vars(self).update(state or {})
        for step, pickled in vars(self).pop("_pickled_outputs", {}).items():
            with suppress(Exception):
                self.result.outputs[step] = pickle.loads(pickled)


class Reject(TierrouteError):
    """A refusal by your own code.

    Raise this in a `Function` to end its step with `error_rejected`, or in a hook to deny. Models see the reason.
    """


class ToolError(TierrouteError):
    """A tool's call had no effect. Raise this in the tool to tell the model why."""

    def __init__(self, message: str, *, kind: ToolErrorKind = "error") -> None:
        super().__init__(message)
        self.kind = kind


def describe(error: BaseException) -> str:
    """An exception for a model or a result to show: its type and the start of its message, with no stack trace."""
    message = str(error).strip().partition("\n")[0][:500]
    return f"{type(error).__name__}: {message}" if message else type(error).__name__


def summarize(error: "ValidationError") -> str:
    """Put pydantic's complaints on one line, without the input, which may be large or private."""
    complaints = [
        ": ".join(filter(None, [".".join(map(str, item["loc"])), _message(item["type"], item["msg"])]))
        for item in error.errors(include_url=False)
    ]
    return "; ".join(complaints[:10])


def _message(kind: str, message: str) -> str:
    return "give a list, even of one" if kind == "sequence_str" else message.removeprefix("Value error, ")
