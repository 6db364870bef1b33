"""What flow.yaml names. Put your own tools here."""

import re

from tierroute import ToolError, tool
from tierroute.testing import Request, ToolUse

ORDERS = {"A-1": "shipped", "A-2": "being packed"}


@tool(writes=False)
def lookup_order(order_id: str) -> dict[str, str]:
    """Find one order by its id, such as A-1."""
    if order_id not in ORDERS:
        raise ToolError(f"there is no order {order_id}", kind="not_found")
    return {"status": ORDERS[order_id]}


def stand_in(request: Request) -> ToolUse | dict[str, str]:
    """Rules in place of Claude, to try the workflow with no key."""
    order = re.search(r"A-\d+", request.text)
    if order is None:
        return {"action": "hand_over"}
    if not request.tools:
        return {"action": "look_up"}
    if not request.tool_results:
        return ToolUse("lookup_order", {"order_id": order[0]})
    found = request.tool_results[-1]
    return {"action": "hand_over" if found.is_error else "replied", "reply": f"[simulated] {found.text}"}
