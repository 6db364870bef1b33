"""Everything that loop.yaml and chain.yaml name: what the desk answers, its tools, and its fixed rules."""

import re
from dataclasses import dataclass
from textwrap import indent
from typing import Any, Literal, Self

from pydantic import BaseModel, Field, model_validator

from tierroute import Context, HookInput, HookOutput, Reject, ToolError, tool

from .database import Database, Order
from .stand_in import stand_in as stand_in  # Imported for the workflow files, which name it.

# What the models answer. Docstrings and descriptions here are sent to them, as part of the schema.

QUEUES = {"clarify": ["none"], "route": ["repair", "replace", "deny"], "escalate": ["human"]}


class Draft(BaseModel):
    """What should happen to a customer's email."""

    action: Literal["clarify", "route", "escalate"]
    queue: Literal["repair", "replace", "deny", "human", "none"]
    reason: str = Field(min_length=1, description="One or two sentences that the customer may be shown.")
    question: str | None = Field(default=None, description="The one question for the customer. Null unless clarifying.")

    # The API cannot enforce a rule across fields. tierroute checks it, and the model is asked to mend its answer.
    @model_validator(mode="after")
    def _fits_its_action(self) -> Self:
        if self.queue not in QUEUES[self.action]:
            raise ValueError(f"the queue for {self.action} must be {' or '.join(QUEUES[self.action])}")
        if (self.action == "clarify") != bool(self.question and self.question.strip()):
            raise ValueError("clarify needs a question, and no other action takes one")
        return self


class Decision(Draft):
    """What the desk did with a customer's email."""

    claim_id: str | None = Field(default=None, description="From create_claim. Null unless repairing or replacing.")

    @model_validator(mode="after")
    def _names_its_claim(self) -> Self:
        if (self.queue in ("repair", "replace")) != bool(self.claim_id):
            raise ValueError("repair and replace need the claim_id from create_claim, and no other queue takes one")
        return self


class Parsed(BaseModel):
    """What to look up."""

    order_id: str | None = Field(description="The order that the complaint is about.")
    email: str | None = Field(description="The sender's address.")


class Plan(Draft):
    """What should happen to a customer's email, with what the tools need to carry it out."""

    defect: str | None = Field(description="The fault in one sentence, for the claim. Null if there is no claim.")
    refund_usd: float | None = Field(description="Postage to refund. Null if none is due.")


# The tools. A model is shown the signature and the docstring, but never `deps`.
# The fields listed in `facts` count as confirmed: later steps and the hand-off are given them.


@dataclass(frozen=True)
class Customer:
    products_by_order: dict[str, str]
    earlier_claims: int


@dataclass(frozen=True)
class Claim:
    claim_id: str
    claim_queue: str


@tool(
    writes=False,
    facts=["order_id", "product", "price_usd", "days_since_purchase", "under_warranty", "earlier_claims"],
)
def lookup_order(order_id: str, deps: Database) -> Order:
    """Find one order, with its retail price, its warranty and the number of the customer's earlier claims.

    Not for guessing at ids, or for when you only have an email address.

    Args:
        order_id: Such as AO-12345. Letter case, spacing and the prefix do not matter.
    """
    if order := _find_order(order_id, deps):
        return order
    raise ToolError(f"there is no order {order_id}", kind="not_found")


def _find_order(order_id: str, database: Database) -> Order | None:
    digits = re.search(r"\d{5,}", order_id)
    return database.order(f"AO-{digits[0]}") if digits else None


@tool(writes=False)
def lookup_customer(email: str, deps: Database) -> Customer:
    """List the orders placed from an email address, to help a customer whose order id was not found.

    Not for any address but the sender's, and not needed once lookup_order has found the order.
    """
    return Customer(deps.products_by_order(email), deps.earlier_claims(email))


@tool(writes=True, facts=["claim_id", "claim_queue"])
def create_claim(order_id: str, queue: Literal["repair", "replace"], defect: str, deps: Database) -> Claim:
    """Open a warranty claim. Call it once, after lookup_order.

    Not for an expired warranty, or for a case that needs a question or an escalation.

    Args:
        defect: The fault in one English sentence, for the workshop.
    """
    order = lookup_order(order_id, deps)
    if not order.under_warranty:
        raise ToolError(f"the warranty on {order.order_id} has expired", kind="not_allowed")
    return Claim(deps.add_claim(order.order_id, queue, defect), queue)


@tool(writes=True, facts=["refund_id"])
def issue_refund(order_id: str, amount: float, deps: Database) -> dict[str, str]:
    """Pay back postage that a customer spent on a faulty product. It is held, and a person approves it.

    Not for the price of the product or for goodwill, and not for a case that gets no claim.

    Args:
        amount: In US dollars.
    """
    order = lookup_order(order_id, deps)
    if not 0 < amount <= order.price_usd:
        raise ToolError("a refund must be more than zero, and at most the price of the order", kind="not_allowed")
    return {"refund_id": deps.add_refund(order.order_id, amount)}


@tool(writes=True, facts=["hand_off_id"])
def escalate_to_human(reason: str, message: str, facts: list[dict[str, Any]], deps: Database) -> dict[str, str]:
    """Put a case in front of a person, with the customer's message and the facts, each with its source.

    Not for a case that the policy settles, or that a question to the customer would.
    """
    return {"hand_off_id": deps.add_hand_off(reason, message, facts)}


# The hooks and the `function` steps: plain code, which no email can talk round.

MAX_PRICE_USD = 400
MAX_EARLIER_CLAIMS = 1


def guard_claims(call: HookInput) -> HookOutput | None:
    """Refuse a claim that is a person's to decide. It reads the records itself, so the model need not have."""
    if _escalation_stands(call):
        return HookOutput("deny", reason="this case has been escalated, so a person decides on its claim")
    order = _find_order(call.tool_input["order_id"], call.deps)
    if order and call.history and (claim := _claims(call, order.order_id)):  # A later turn may repeat any write.
        return HookOutput("deny", reason=f"{order.order_id} already has the claim {claim[-1].claim_id}; give that one")
    if order and order.price_usd > MAX_PRICE_USD:
        return HookOutput("deny", reason=f"{order.order_id} retails at over ${MAX_PRICE_USD}; escalate it")
    if order and order.earlier_claims > MAX_EARLIER_CLAIMS:
        return HookOutput("deny", reason=f"its customer has made {order.earlier_claims} earlier claims; escalate it")
    return None


def _claims(ctx: Context, order_id: str | None = None) -> list[Claim]:
    """Those that were opened, in this turn of a chat or an earlier one, for one order or for all."""
    opened = [fact for fact in ctx.facts_block if fact.source == "create_claim"]
    if order_id:
        opened = [fact for fact in opened if order_id.removeprefix("AO-") in fact.arguments.get("order_id", "")]
    return [Claim(**fact.values) for fact in opened]


def _escalation_stands(ctx: Context) -> bool:
    """From the first draft that says escalate until a review overturns it, and for good once it is handed off."""
    if "hand_off_id" in ctx.facts:
        return True
    if ctx.reviews:
        return ctx.reviews[-1].verdict != "sent_back" and _escalates(ctx.outputs[ctx.reviews[-1].step])
    return any(map(_escalates, ctx.outputs.values()))


def _escalates(output: Any) -> bool:
    return getattr(output, "action", None) == "escalate"


def check_claim(ctx: Context) -> None:
    """A decision must name the latest claim, unless the customer has been told of it, and may not make one up."""
    claim_id, queue = ctx.facts.get("claim_id"), ctx.facts.get("claim_queue")
    named = Claim(ctx.previous.claim_id, ctx.previous.queue)
    answers = " ".join(said["content"] for said in ctx.history if said["role"] == "assistant")
    if named == Claim(claim_id or "", queue or ""):
        return
    if claim_id and claim_id not in answers:
        raise Reject(f"create_claim opened {claim_id} in the {queue} queue, and the decision must say so")
    if named.claim_id and named not in _claims(ctx):
        raise Reject(f"create_claim has opened no claim {named.claim_id} in the {named.claim_queue} queue")


def hand_off_whole_chat(call: HookInput) -> HookOutput | None:
    """The last message of a chat may be only "yes, it is", so the person who takes over is given all of them."""
    if not (call.history or call.replies):
        return None
    said = [*call.history, *({"role": "user", "content": text} for text in (call.message, *call.replies))]
    # Indented, so that nothing a customer writes can pass for the desk's words.
    turns = (f"{'Customer' if each['role'] == 'user' else 'Desk'}:\n{indent(each['content'], '  ')}" for each in said)
    return HookOutput(updated_input={**call.tool_input, "message": "\n".join(turns)})


def give_up(ctx: Context) -> Decision:
    """The decision for a case that the models could not settle. It takes nothing from their drafts."""
    cause = f"{ctx.error.step} ended with {ctx.error.subtype}" if ctx.error else "its review did not settle it"
    return Decision(action="escalate", queue="human", reason=f"A person will take over this case ({cause}).")


def assemble(ctx: Context) -> Decision:
    """The end of the chain. The reply supplies the wording, and can change neither the queue nor the claim."""
    queue = ctx.outputs["classify"].queue
    claim_id = None if queue == "deny" else ctx.facts.get("claim_id")  # In a chat, it may be another order's.
    return Decision(action="route", queue=queue, reason=ctx.outputs["reply"], claim_id=claim_id)


def open_desk() -> Database:
    """The `deps` of a run. Each gets a database of its own, so that no case changes the answer to another."""
    return Database()
