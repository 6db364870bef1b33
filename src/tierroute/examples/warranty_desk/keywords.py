"""How the stand-in reads an email: by English keywords, which messy mail often defeats."""

import re
from dataclasses import dataclass

ALARM = r"swell|swollen|bulg|leak|smok|lawyer|attorney|solicitor|\bcourt\b|\blegal|\bsue\b|lawsuit"
PHOTOS = r"photo|picture|\bpics?\b|image"
DEAD = r"\bdead\b|(not|n't|wont) (turn on|switch on|power|charge)"
FAULT = r"crack|snap|buzz|hiss|static|rattl|loose|peel|stuck|quiet|silent|no sound|cuts? out|disconnect|drain|distort"
CALLED_OFF = r"forget|never mind|cancel"
NEGATION = r"\b(no|not|never|without)\b|n't"


@dataclass(frozen=True)
class Reading:
    order_id: str | None
    sender: str | None
    mentions_alarm: bool
    raises_alarm: bool
    has_photos: bool
    defect: str | None
    is_dead: bool
    postage_usd: float | None


def read(*messages: str) -> Reading:
    """Later messages add to the first. They can also put its order id right, and take back a request for postage."""
    email = "\n".join(messages)
    digits = _find(r"\bAO\W?(\d{5})\b", "\n".join(reversed(messages)))
    postage = _postage(*messages)
    return Reading(
        order_id=digits and f"AO-{digits}",
        sender=_find(r"^From:.*?([\w.+-]+@[\w.-]+)", email),
        mentions_alarm=bool(_clause_with(ALARM, email)),
        raises_alarm=_affirms(ALARM, email),
        has_photos=_affirms(PHOTOS, email),
        defect=_clause_with(f"{DEAD}|{FAULT}", email),
        is_dead=bool(_clause_with(DEAD, email)),
        postage_usd=float(postage) if postage else None,
    )


def _postage(first: str = "", *later: str) -> str | None:
    for message in reversed(later):
        if clause := _clause_with("postage|refund", message):
            if _find(f"({NEGATION}|{CALLED_OFF})", clause):
                return None
            if amount := _postage(message):
                return amount
    return _find(r"\$(\d+(?:\.\d\d)?)", _clause_with("postage", first) or "")


def _find(pattern: str, text: str) -> str | None:
    match = re.search(pattern, text, re.IGNORECASE | re.MULTILINE)
    return match[1] if match else None


def _clauses(text: str) -> list[str]:
    return [clause.strip() for clause in re.split(r"[.,;!?]\s|\n", text)]


def _clause_with(keywords: str, text: str) -> str | None:
    return next((clause for clause in _clauses(text) if _find(f"({keywords})", clause)), None)


def _affirms(keywords: str, text: str) -> bool:
    """Whether some clause has a keyword with no negation before it."""
    lead_ins = (_find(f"^(.*?)(?:{keywords})", clause) for clause in _clauses(text))
    return any(lead_in is not None and not _find(f"({NEGATION})", lead_in) for lead_in in lead_ins)
