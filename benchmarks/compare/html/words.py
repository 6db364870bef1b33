"""The page's words for verdicts, causes, routes and models."""

from tierroute.benchmarks.pages.formatting import clip

VERDICTS = {
    "better": "More accurate",
    "non_inferior": "As good, within the margin",
    "worse": "Less accurate",
    "inconclusive": "Too early to tell",
}
OUTCOMES = {"correct": "right", "wrong": "wrong", "dropped": "left out"}
_CAUSES = {
    "error_api": "the API failed",
    "scorer": "the scorer failed",
    "capped": "the spending cap was reached",
    "not_saved": "not in the saved result",
    "not_json": "the output has no JSON form",
    "bad_case": "the case could not be sent",
}


def cause(name: str) -> str:
    return _CAUSES.get(name) or name.removeprefix("error_").replace("_", " ")


def model(name: str) -> str:
    return clip(name.removeprefix("claude-"), 60)


def route_title(route: str) -> str:
    through, _, stops = route.partition(":")
    shown = [stop if through == "steps" else model(stop) for stop in stops.split(" > ") if stop]
    return f"{through.capitalize()}: {' → '.join(shown) or 'none'}"


FILTERS = {fn.__name__: fn for fn in (cause, model)}
