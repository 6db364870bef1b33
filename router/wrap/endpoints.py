"""Which of the SDK's requests are metered, which are free, and which may cost what nobody here can count."""

import re
from functools import lru_cache
from typing import Literal

import httpx2

Endpoint = Literal["messages", "count", "free", "unmetered"]

_FREE_POSTS = re.compile(
    r"/v1/(agents|compliance|environments|files|memory_stores|organizations|skills|tunnels|user_profiles|vaults)(/.*)?"
    r"|/v1/(deployments|dreams|messages/batches|sessions)/[^/]+/(archive|cancel|pause)"
)


@lru_cache(maxsize=256)
def endpoint_of(method: str, url: str) -> Endpoint:
    """A path that is not known to be free is taken to cost."""
    if method.lower() in ("get", "head", "delete"):
        return "free"
    if ".." in (path := "/" + httpx2.URL(url).path.strip("/")):
        return "unmetered"
    if path.endswith("/v1/messages"):
        return "messages"
    if path.endswith("/v1/messages/count_tokens"):
        return "count"
    return "free" if _FREE_POSTS.fullmatch(path) else "unmetered"
