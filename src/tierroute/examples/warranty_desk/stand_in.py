"""A few rules that answer in place of the models, so that the desk runs without a key.

They see only the request, and tell what is wanted from its schema and tools. Their answers exercise the workflows,
and say nothing about how well Claude would do.
"""

import json
import re
from dataclasses import dataclass
from typing import Any

from tierroute.testing import Request, ToolUse

from .keywords import Reading, read

Json = dict[str, Any]

MARK = "[simulated]"
NOTE = "<workflow:"
FACT = r"(?m)^confirmed by the tool \w+(?: for (\{.*?\}))?: (\{.*)"
EVIDENCE = r"<workflow:evidence>\n(.*)"


@dataclass(frozen=True)
class Case:
    """What one request shows: the email, what the tools have confirmed, and whether the order was not found."""

    email: Reading
    facts: Json
    order_is_unknown: bool
    tools_tried: set[str]
    follows_another: bool


def stand_in(request: Request) -> Json | ToolUse | str:
    case = _case_in(request)
    fields = request.schema["properties"] if request.schema else {}
    if "Read" in request.tools and "Read" not in case.tools_tried:
        return ToolUse("Read", {"file_path": "policy.md"})
    if request.tools:
        return _next_call(case) or _with_claim(_decide(case), case.facts)
    if "verdict" in fields:
        return _review(case, may_send_back="sent_back" in fields["verdict"]["enum"])
    if "order_id" in fields:
        return {"order_id": case.email.order_id, "email": case.email.sender}
    if "defect" in fields:
        return _decide(case) | {"defect": case.email.defect, "refund_usd": case.email.postage_usd}
    if "action" in fields:
        return _first_look(case)
    return str(_decide(case)["reason"])


def _case_in(request: Request) -> Case:
    """In a chat, a case is all that the customer has said since the desk last settled one."""
    messages = request.messages
    start = max((index for index, message in enumerate(messages) if _said([message])), default=0)
    settled = [index for index, message in enumerate(messages[:start]) if _settles(message)]
    email = read(*_said(messages[max(settled, default=0) :]))
    turn = Request({"messages": messages[start:]})
    notes = dict(re.findall(r"<workflow:(\w+)[^>]*>\n(.*)\n</workflow:", turn.text))
    errors = [notes.get("error", ""), notes.get("evidence", ""), *(r.text for r in turn.tool_results if r.is_error)]
    tried = {result.name for result in turn.tool_results}
    if '"tool":"issue_refund"' in "".join(re.findall(EVIDENCE, _notes(messages[max(settled, default=0) : start]))):
        tried.add("issue_refund")  # A person has denied it.
    is_unknown = any("not_found" in error for error in errors)
    return Case(email, _facts(request, email.order_id), is_unknown, tried, follows_another=bool(settled))


def _facts(request: Request, order_id: str | None) -> Json:
    """A chat carries its facts over, so those about other orders are left out."""
    found = [(json.loads(about or "{}"), values) for about, values in re.findall(FACT, _notes(request.messages))]
    found += [(each.input, each.text) for each in request.tool_results if not each.is_error and each.name != "Read"]
    relevant = (values for about, values in found if not order_id or order_id[3:] in about.get("order_id", order_id))
    return {name: value for values in relevant for name, value in json.loads(values).items()}


def _texts(message: Json) -> list[str]:
    content = message["content"]
    return [content] if isinstance(content, str) else [block["text"] for block in content if block["type"] == "text"]


def _said(messages: list[Json]) -> list[str]:
    """Each of the customer's messages, without the workflow's notes."""
    own = ([text for text in _texts(each) if not text.startswith(NOTE)] for each in messages if each["role"] == "user")
    return ["\n".join(texts) for texts in own if texts]


def _notes(messages: list[Json]) -> str:
    return "\n".join(text for message in messages for text in _texts(message) if text.startswith(NOTE))


def _settles(message: Json) -> bool:
    return message["role"] == "assistant" and bool(
        re.search(r'"action": ?"(route|escalate)"', "".join(_texts(message)))
    )


def _decide(case: Case) -> Json:
    """The rules of prompts/policy.md, in their order. Every step that decides a case uses this."""
    email, facts = case.email, case.facts
    needed = {"your order id": email.order_id, "photos": email.has_photos, "a description of the fault": email.defect}
    if email.raises_alarm:
        return _draft("escalate", "human", "This may be a safety or legal matter.")
    if case.follows_another and not (email.order_id or email.defect):
        return _draft("clarify", "none", "Your case is in hand.", "Is there anything else that we can help with?")
    if missing := [what for what, given in needed.items() if not given]:
        return _draft("clarify", "none", "Some details are missing.", f"Could you send {' and '.join(missing)}?")
    if case.order_is_unknown:
        return _draft("clarify", "none", f"We have no order {email.order_id}.", "Could you check your order id?")
    if "order_id" not in facts:
        return _draft("route", "repair", "The email is complete, and the order is still to be looked up.")
    return _decide_by_order(email, facts)


def _decide_by_order(email: Reading, facts: Json) -> Json:
    if facts["price_usd"] > 400:
        return _draft("escalate", "human", f"The {facts['product']} retails at over $400.")
    if facts["earlier_claims"] >= 2:
        return _draft("escalate", "human", f"There have been {facts['earlier_claims']} earlier claims.")
    if not facts["under_warranty"]:
        return _draft("route", "deny", f"The warranty on your {facts['product']} has expired.")
    queue = facts.get("claim_queue") or ("replace" if email.is_dead or facts["days_since_purchase"] <= 30 else "repair")
    return _draft("route", queue, f"We will {queue} your {facts['product']} under warranty.")


def _with_claim(draft: Json, facts: Json) -> Json:
    return draft | {"claim_id": facts.get("claim_id") if draft["queue"] in ("repair", "replace") else None}


def _first_look(case: Case) -> Json:
    """Errs towards escalating, as prompts/triage.md asks: even "no swelling" is enough."""
    if case.email.mentions_alarm:
        return _draft("escalate", "human", "The email mentions a safety or legal matter.")
    return _decide(case)


def _review(case: Case, *, may_send_back: bool) -> Json:
    own = _decide(case)
    if own["action"] == "escalate":
        return {"verdict": "upheld", "feedback": own["reason"], "replacement": None}
    feedback = f"{MARK} No rule calls for a person."
    if may_send_back:
        return {"verdict": "sent_back", "feedback": feedback, "replacement": None}
    return {"verdict": "replaced", "feedback": feedback, "replacement": own}


def _next_call(case: Case) -> ToolUse | None:
    """The first call that the case needs and that has not been tried."""
    email, queue = case.email, _decide(case)["queue"]
    gets_claim = "order_id" in case.facts and queue in ("repair", "replace")
    needs_claim = gets_claim and "claim_id" not in case.facts
    calls: list[tuple[object, str, Json]] = [
        (email.order_id, "lookup_order", {"order_id": email.order_id}),
        (case.order_is_unknown and email.sender, "lookup_customer", {"email": email.sender}),
        (gets_claim and email.postage_usd, "issue_refund", {"order_id": email.order_id, "amount": email.postage_usd}),
        (needs_claim, "create_claim", {"order_id": email.order_id, "queue": queue, "defect": email.defect}),
    ]
    tried = case.tools_tried
    return next((ToolUse(name, arguments) for needed, name, arguments in calls if needed and name not in tried), None)


def _draft(action: str, queue: str, reason: str, question: str | None = None) -> Json:
    question = question and f"{MARK} {question}"
    return {"action": action, "queue": queue, "reason": f"{MARK} {reason}", "question": question}
