"""An app's request, in the form in which the meter takes one."""

from typing import Any

from tierroute.router.backend.protocol import Body
from tierroute.router.wrap.bounds import Size
from tierroute.schemas.fallback import nearest_effort
from tierroute.schemas.models import ALL_EFFORTS, Model, base_id, nearest_thinking
from tierroute.steps.conversation.media import Media

_COUNTED = ("model", "messages", "system", "tools", "tool_choice", "thinking", "output_config", "output_format")


class AppRequest:
    """A body that is sent as it is, unless its `max_tokens` has to be lowered.

    With no `size` there is no ceiling, so nothing is spent on bounding it, and it may cost whatever it does.
    """

    def __init__(self, body: Body, model: Model, size: Size | None) -> None:
        self.settings, self.messages, self._size = body, body["messages"], size
        self.counted: dict[int, int | None] = {}
        self.why_uncounted = ""
        self.has_server_tools = size is None
        self.caches_for_an_hour = bool(size and size.caches_for_an_hour)
        self.input_bound = min(size.tokens, model.context_window) if size else 0
        self.unmeasured_media = Media(1, is_unbounded=True, hidden=size.hidden) if size and size.hidden else Media()
        if size and not size.can_be_counted:
            self.counted[len(self.messages)] = None

    def prompt(self) -> Body:
        return {name: self.settings[name] for name in _COUNTED if name in self.settings}

    def request(self, max_tokens: int, *, cache_tail: bool) -> Body:
        body = self.settings
        return body if max_tokens >= body["max_tokens"] else body | {"max_tokens": max_tokens}

    def for_model(self, model_id: str, model: Model) -> "AppRequest":
        return AppRequest(for_model(self.settings, model_id, model), model, self._size)


def for_model(body: Body, model_id: str, model: Model) -> Body:
    """The same request to another model, within its output limit and with the nearest effort and thinking."""
    changed: dict[str, Any] = body | {"model": model_id, "max_tokens": min(body["max_tokens"], model.max_output_tokens)}
    effort = None
    if (config := body.get("output_config")) and config.get("effort") in ALL_EFFORTS:
        effort = nearest_effort(config["effort"], model)
        config = config | {"effort": effort}
        changed["output_config"] = {name: value for name, value in config.items() if value is not None}
    if isinstance(thinking := body.get("thinking"), dict) and base_id(model_id) != base_id(body["model"]):
        changed["thinking"] = nearest_thinking(thinking, model_id, effort)
        if changed["thinking"] is None:
            del changed["thinking"]
    return changed
