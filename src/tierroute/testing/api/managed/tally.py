"""What one simulated session has used, as its usage events give it."""

from collections.abc import Callable
from decimal import ROUND_HALF_UP, Decimal

from tierroute.schemas.models import WEB_SEARCH_USD
from tierroute.schemas.money import exact_arithmetic
from tierroute.testing.wire.blocks import Json

_SECONDS_A_REQUEST, _USD_A_REQUEST = 4.5, Decimal("0.0001")
"""How long each request is said to keep a session running, and what that costs at $0.08 an hour."""
_COUNTS = ("input_tokens", "output_tokens", "cache_read_input_tokens", "cache_creation_input_tokens")


class Tally:
    """`charge` puts a fee on the simulator's bill, which has the tokens already."""

    def __init__(self, charge: Callable[[Decimal], None]) -> None:
        self.requests: list[Json] = []
        self._charge = charge
        self._searches = 0
        self._usd = Decimal(0)

    @exact_arithmetic
    def add_request(self, usage: Json, usd: Decimal) -> None:
        self.requests.append({name: usage.get(name) or 0 for name in _COUNTS})
        self._usd += usd + _USD_A_REQUEST
        self._charge(_USD_A_REQUEST)

    @exact_arithmetic
    def add_search(self) -> None:
        self._searches += 1
        self._usd += WEB_SEARCH_USD
        self._charge(WEB_SEARCH_USD)

    @exact_arithmetic
    def has_reached(self, budget: Json | None) -> bool:
        return bool(budget and self._usd * 100 >= int(budget["max_list_cost"]["amount"]))

    @exact_arithmetic
    def usage(self) -> Json:
        total: Json = {name: sum(each[name] for each in self.requests) for name in _COUNTS}
        written = total.pop("cache_creation_input_tokens")
        return total | {
            "cache_creation": {"ephemeral_5m_input_tokens": written, "ephemeral_1h_input_tokens": 0},
            "active_seconds": len(self.requests) * _SECONDS_A_REQUEST,
            "list_cost": {"amount": str(int((self._usd * 100).to_integral_value(ROUND_HALF_UP))), "currency": "USD"},
            "server_tool_use": {"web_search_requests": self._searches},
        }
