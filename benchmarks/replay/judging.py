"""Has a `Judge` score free text, with the recorded reply as its reference."""

from collections.abc import Mapping
from dataclasses import replace
from decimal import Decimal

from tierroute.benchmarks.cases.case import Case
from tierroute.benchmarks.cases.recorded_calls import RecordedCall, content_of, words_of
from tierroute.benchmarks.compare.judge.judging import Judging
from tierroute.benchmarks.compare.judge.options import Judge
from tierroute.benchmarks.compare.results.trial import CAPPED, Judged
from tierroute.benchmarks.compare.trials.spend_cap import Spending
from tierroute.router.backend.protocol import ANYWHERE, Body
from tierroute.router.backend.sdk import SdkBackend
from tierroute.schemas.limits import DataPolicy
from tierroute.schemas.messages import Block
from tierroute.steps.outcomes import Halt, StepFailed
from tierroute.steps.values.json_data import THINKING_TYPES, joined_text, text_block, to_json

RUBRIC = (
    "The answer could be sent in place of the reference. It follows the same instructions, reaches the same decision, "
    "contradicts none of its facts, and leaves out nothing that the user needs."
)


class ReplyJudge:
    """It is sent what the recorded call was sent, and so works in the region that the call kept to."""

    def __init__(self, judge: Judge, backend: SdkBackend, spending: Spending) -> None:
        self._judge, self._backend, self._spending = judge, backend, spending
        self.cost_usd = Decimal(0)

    def account_of(self, call: RecordedCall) -> str:
        judging = self._judging(call)
        return judging.account_of(judging.cases[0])

    async def judged(self, call: RecordedCall, replies: Mapping[str, Body]) -> dict[str, Judged]:
        """By model. Raises `Halt` at the cap."""
        judging, verdicts = self._judging(call), {}
        try:
            for model, reply in replies.items():
                verdicts[model] = judged = await judging.judged(judging.cases[0], words_of(reply), self._spending, None)
                if judged.subtype == CAPPED:
                    raise Halt(StepFailed("error_quota", judged.reason))
        finally:
            self.cost_usd += judging.report(1).cost_usd
        return verdicts

    def _judging(self, call: RecordedCall) -> Judging:
        """One for each call, so that no request is held for longer than its replay."""
        region = call.request.get("inference_geo") or self._backend.platform.geography_of(call.model)
        region = (call.policy and call.policy.region) or region
        policy = None if region in (None, ANYWHERE) else DataPolicy(region=region)
        return Judging(replace(self._judge, client=self._backend, data_policy=policy), [], [_case_of(call)])


def _case_of(call: RecordedCall) -> Case:
    """All that the model was given, since the answer may rest on the system prompt or on a tool's result."""
    *before, last = [{"role": each["role"], "content": _readable(each)} for each in call.request["messages"]]
    system = {"role": "system", "content": content_of({"content": call.request.get("system")})}
    history = [_as_history(turn) for turn in (system, *before) if turn["content"]]
    expected = {"reference": words_of(call.reply)}
    return Case(call.run_id, joined_text(last["content"]), expected, message=last["content"], history=history)


def _as_history(turn: Body) -> Body:
    if turn["role"] != "system":
        return turn
    return {"role": "user", "content": [text_block("The assistant's instructions:"), *turn["content"]]}


def _readable(message: Body) -> list[Block]:
    blocks: list[Block] = []
    for block in content_of(message):
        if block["type"] == "tool_result":
            blocks += [text_block(f"A tool's {'error' if block.get('is_error') else 'result'}:"), *_readable(block)]
        elif block["type"] in ("text", "image", "document"):
            blocks.append(block)
        elif block["type"] not in THINKING_TYPES:
            blocks.append(text_block(to_json(block)))
    return blocks
