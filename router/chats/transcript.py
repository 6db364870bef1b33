"""Reads a chat's turns as the messages that its user has sent and been given."""

from collections.abc import Iterator
from contextlib import suppress
from datetime import UTC, datetime
from typing import Any, Literal

from tierroute.router.run.chat_log import ChatId, ChatLog
from tierroute.router.run.journal import fold
from tierroute.router.run.results import RunView
from tierroute.router.store import Store
from tierroute.router.workflow.graph import Workflow
from tierroute.schemas.chats import ChatMessage
from tierroute.schemas.journal import AnswerGiven, RunStopped
from tierroute.schemas.runs import RunInfo
from tierroute.steps.chats.carry_over import answer_of
from tierroute.steps.outputs.output_type import InvalidOutput
from tierroute.steps.state.run_state import RunState
from tierroute.steps.values.conversion import to_data_with_gaps
from tierroute.steps.values.json_data import as_text, joined_text


def messages_of(store: Store, chat: ChatId, workflow: Workflow) -> list[ChatMessage]:
    turns = ((store.read(run_id), store.info(run_id)) for run_id in ChatLog.read(store, chat).run_ids)
    return [each for entries, info in turns if entries and info for each in _of_turn(fold(entries), info, workflow)]


def _of_turn(state: RunState, info: RunInfo, workflow: Workflow) -> Iterator[ChatMessage]:
    def message(role: Literal["user", "assistant"], text: str, at: float, output: Any = None) -> ChatMessage:
        when = datetime.fromtimestamp(at, UTC)
        return ChatMessage(role=role, text=text, output=output, run_id=info.run_id, subtype=info.subtype, at=when)

    yield message("user", state.message_text, state.header.at)
    asked = set[str]()
    for entry in state.entries:
        if isinstance(entry, RunStopped) and not entry.agent:
            questions = {item.id: item.question for item in entry.pending if item.question and item.id not in asked}
            yield from (message("assistant", question, entry.at) for question in questions.values())
            asked |= questions.keys()
        elif isinstance(entry, AnswerGiven) and entry.reply:
            yield message("user", joined_text(entry.reply), entry.at)
    if (answer := answer_of(state)) and answer.has_output:
        data = RunView(None, state).final_output()
        yield message(
            "assistant", as_text(to_data_with_gaps(data)), state.entries[-1].at, _typed(state, workflow, data)
        )


def _typed(state: RunState, workflow: Workflow, data: Any) -> Any:
    """An answer from before the workflow's type was changed stays JSON data."""
    with suppress(InvalidOutput):
        return RunView(workflow, state).final_output()
    return data
