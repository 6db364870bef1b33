"""The desk of crash_desk.py with branches. Two items and a third branch all want the same three writes."""

from crash_desk import Desk

from tierroute import Each, Function, Loop, Parallel, Ref


class BranchingDesk(Desk):
    def __init__(self, *arguments):
        super().__init__(*arguments)
        tools = self._tools(idempotent=False)
        each = Each("each", over=Ref("list"), run=Loop("work", prompt="Work the item.", tools=tools))
        steps = [
            Function("list", lambda ctx: ["lid", "spout"], next="both"),
            Parallel("both", branches={"items": each, "whole": Loop("work", prompt="Work the claim.", tools=tools)}),
        ]
        self.router = self.router.with_options(steps=steps)

    def _respond(self, request):
        self.note("turns", f"{request.system} {request.text!r} {len(request.messages)}")
        return super()._respond(request)
