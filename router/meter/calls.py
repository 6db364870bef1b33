"""What a caller asks of the meter, and all that the meter needs to know of a request."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass, replace
from typing import Any, Protocol

from tierroute.router.backend.protocol import OnText
from tierroute.schemas.fallback import FallbackModel
from tierroute.schemas.models import Model
from tierroute.steps.conversation.media import Media
from tierroute.steps.costs.ceiling import OutputTokenRange


class Sendable(Protocol):
    """A request but for its `max_tokens`, and what is known of its size. A step's `Conversation` is one."""

    counted: dict[int, int | None]
    """The meter's own note of what the API counted, by the number of messages. It starts empty."""
    why_uncounted: str

    @property
    def settings(self) -> dict[str, Any]:
        """Of these the meter reads only `model`."""

    @property
    def messages(self) -> Sequence[Any]:
        """Of these the meter reads only how many there are."""

    @property
    def input_bound(self) -> int: ...

    @property
    def unmeasured_media(self) -> Media: ...

    @property
    def has_server_tools(self) -> bool: ...

    @property
    def caches_for_an_hour(self) -> bool: ...

    def prompt(self) -> dict[str, Any]:
        """The request as `count_tokens` takes it."""

    def request(self, max_tokens: int, *, cache_tail: bool) -> dict[str, Any]: ...

    def for_model(self, model_id: str, model: Model) -> "Sendable":
        """The same system, tools and messages, with options that this model takes and a bound that holds for it.

        If it raises `StepFailed`, that fallback is passed over.
        """


@dataclass
class ModelCall:
    """A request to make, and the model's row that prices it.

    Attributes:
        cache_tail: Whether to write the conversation to the cache, for a next turn to read.
        listen: Called before each attempt. If it gives a function, the attempt's text is streamed to that.
        last_answerer: The model that answered this conversation last, if a gateway put it in the place of `model`.
        fallbacks: The models to go on with, in order, if this one is overloaded, out of reach or retired.
        cached_by: The id of a fallback that has this conversation in its cache, and so is asked first.
        counts_before_lowering: Whether `max_tokens` may be lowered only once the API has been asked to count.
        in_place_of: Set by the meter on a call to a fallback: the id of the model that was asked for.
    """

    conversation: Sendable
    model: Model
    output: OutputTokenRange
    cache_tail: bool = False
    listen: Callable[[], OnText | None] | None = None
    last_answerer: str | None = None
    fallbacks: Sequence[FallbackModel] = ()
    cached_by: str | None = None
    counts_before_lowering: bool = False
    in_place_of: str | None = None

    @property
    def model_id(self) -> str:
        return str(self.conversation.settings["model"])

    def to(self, fallback: FallbackModel) -> "ModelCall":
        conversation = self.conversation.for_model(*fallback)
        return replace(self, conversation=conversation, model=fallback.model, fallbacks=(), in_place_of=self.model_id)
