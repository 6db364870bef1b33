"""What differs between the places that serve Claude: model ids, and how inference is kept in a region. No I/O."""

import re
from collections.abc import Mapping
from dataclasses import dataclass
from decimal import Decimal
from functools import lru_cache
from typing import Any

from tierroute.router.backend.protocol import Body
from tierroute.schemas.models import GOVCLOUD_MULTIPLIER, REGIONAL_MULTIPLIER

_PLAIN_ID = re.compile(r"(?P<name>claude-[a-z]+-(?P<major>\d+)(?:-(?P<minor>\d{1,2}))?)(?:-(?P<date>\d{8}))?")
_BEDROCK_ID = re.compile(
    r"(?:arn:[^:]*:bedrock:(?P<home>[^:]*):.+/)?(?:(?P<geography>[a-z-]+)\.)?(?P<foundation>anthropic\..+)"
)

# The clouds know models before 4.6 only by their dated ids.
_DATES = {"claude-haiku-4-5": "20251001", "claude-sonnet-4-5": "20250929", "claude-opus-4-5": "20251101"}
_BEDROCK_VERSIONS = {"claude-opus-4-6": "-v1"}

# The cloud regions within each geography. "eu" is the European Union, so London and Zurich are not in it.
_AWS_GEOGRAPHIES = {
    "us": r"us-(east|west)-\d",
    "us-gov": r"us-gov-(east|west)-\d",
    "eu": r"eu-(west-[13]|central-1|north-1|south-[12])",
    "ca": r"ca-(central|west)-1",
    "jp": r"ap-northeast-[13]",
    "au": r"ap-southeast-[24]",
    "in": r"ap-south-[12]",
    "apac": r"ap-[a-z]+-\d",
}
_GOOGLE_GEOGRAPHIES = {
    "us": r"us-[a-z]+\d+",
    "eu": r"europe-(west(1|3|4|8|9|10|12)|north[12]|central2|southwest1)",
}


class Platform:
    """A server that takes ids as they are written, and of which nothing more is known. Foundry is one."""

    provider = "anthropic"

    def region_problem(self, region: str, model_id: str) -> str | None:
        return (
            f"this client does not show where it runs {model_id}: "
            f"use Anthropic, AnthropicBedrock or AnthropicVertex to keep it in {region!r}"
        )

    def for_sending(self, request: Body, region: str | None) -> Body:
        return request | {"model": self._wire_id(request["model"], region)}

    def for_counting(self, prompt: Body) -> Body:
        return prompt | {"model": self._wire_id(prompt["model"], None)}

    def is_regional(self, sent: Body) -> bool:
        """Whether this request, as `for_sending` made it, is billed at the regional price."""
        return "inference_geo" in sent or _geography_of(sent["model"]) not in (None, "global")

    def regional_multiplier(self, model_id: str) -> Decimal:
        return GOVCLOUD_MULTIPLIER if _geography_of(model_id) == "us-gov" else REGIONAL_MULTIPLIER

    def geography_of(self, model_id: str) -> str | None:
        """The region to send another model's request to, for it to stay where this id keeps inference."""
        return None

    def _wire_id(self, model_id: str, region: str | None) -> str:
        return model_id


class ClaudeApi(Platform):
    """Anthropic's own API, also where AWS or Google Cloud is only the gateway to it."""

    def region_problem(self, region: str, model_id: str) -> str | None:
        plain = _PLAIN_ID.fullmatch(model_id)
        if region != "us":
            return (
                f"Anthropic's API can keep inference only in 'us': "
                f"for {region!r}, use an AnthropicBedrock or AnthropicVertex client in that region"
            )
        if not plain:
            return f"Anthropic's API is not known to keep {model_id} in 'us': name a Claude model by its plain id"
        if (int(plain["major"]), int(plain["minor"] or 0)) < (4, 6):
            return f"Anthropic's API cannot keep {model_id} in 'us': use a model of version 4.6 or later"
        return None

    def for_sending(self, request: Body, region: str | None) -> Body:
        return request | {"inference_geo": region} if region else request


@dataclass(frozen=True)
class _Aws(Platform):
    """What Bedrock's two endpoints have in common."""

    aws_region: str
    provider = "aws.bedrock"

    def is_regional(self, sent: Body) -> bool:
        # An id or ARN that hides its geography gets the higher price.
        return self._is_govcloud or _geography_of(sent["model"]) != "global"

    def regional_multiplier(self, model_id: str) -> Decimal:
        return GOVCLOUD_MULTIPLIER if self._is_govcloud else super().regional_multiplier(model_id)

    @property
    def _is_govcloud(self) -> bool:
        return self.aws_region.startswith("us-gov-")


class Bedrock(_Aws):
    """The id decides. Its prefix names a geography, and with none the model runs in the client's own region."""

    def region_problem(self, region: str, model_id: str) -> str | None:
        if not _lies_in(self.aws_region, region, _AWS_GEOGRAPHIES):
            return (
                f"the Bedrock client is in {self.aws_region}, which is not known to be in {region!r}: change its "
                f"aws_region, or name that region or one of the geographies {', '.join(_AWS_GEOGRAPHIES)}"
            )
        decorated = _BEDROCK_ID.fullmatch(self._wire_id(model_id, region))
        if not decorated:
            return f"{model_id} does not show where Bedrock runs it: name the model by its plain id"
        if decorated["geography"] not in (None, region) or decorated["home"] not in (None, self.aws_region):
            return f"{model_id} lets Bedrock run it outside {region!r}: name the model by its plain id"
        return None

    def geography_of(self, model_id: str) -> str | None:
        geography = _geography_of(model_id)
        return None if geography == "global" or _PLAIN_ID.fullmatch(model_id) else geography or self.aws_region

    def for_counting(self, prompt: Body) -> Body:
        """Bedrock counts for a foundation model, and not for an inference profile."""
        decorated = _BEDROCK_ID.fullmatch(self._wire_id(prompt["model"], None))
        return prompt | {"model": decorated["foundation"]} if decorated else prompt

    def _wire_id(self, model_id: str, region: str | None) -> str:
        if not _PLAIN_ID.fullmatch(model_id):
            return model_id
        name, date = _name_and_date(model_id)
        version = f"-{date}-v1:0" if date else _BEDROCK_VERSIONS.get(name, "")
        return f"{self._prefix(region)}anthropic.{name}{version}"

    def _prefix(self, region: str | None) -> str:
        if region:
            return f"{region}." if region in _AWS_GEOGRAPHIES else ""
        # Global profiles serve only the commercial regions.
        return "us-gov." if self._is_govcloud else "global."


class Mantle(_Aws):
    """Bedrock's Messages endpoint. Neither its client nor its ids say whether it routes globally."""

    def _wire_id(self, model_id: str, region: str | None) -> str:
        plain = _PLAIN_ID.fullmatch(model_id)
        return f"anthropic.{plain['name']}" if plain else model_id


@dataclass(frozen=True)
class Vertex(Platform):
    """The client's location decides: "global", a geography or one region."""

    location: str
    provider = "gcp.vertex_ai"

    def region_problem(self, region: str, model_id: str) -> str | None:
        if _lies_in(self.location, region, _GOOGLE_GEOGRAPHIES):
            return None
        return (
            f"the Vertex client's region is {self.location!r}, which is not known to be in {region!r}: "
            f"give the client that region, or one within it"
        )

    def is_regional(self, sent: Body) -> bool:
        return self.location != "global"

    def _wire_id(self, model_id: str, region: str | None) -> str:
        name, date = _name_and_date(model_id)
        return f"{name}@{date}" if date else name


def platform_of(client: Any) -> Platform:
    if client is None:
        return ClaudeApi()

    import anthropic

    match client:
        case anthropic.AnthropicBedrock() | anthropic.AsyncAnthropicBedrock():
            return Bedrock(client.aws_region)
        case anthropic.AnthropicBedrockMantle() | anthropic.AsyncAnthropicBedrockMantle():
            return Mantle(client.aws_region or "")
        case anthropic.AnthropicVertex() | anthropic.AsyncAnthropicVertex():
            return Vertex(client.region)
        case anthropic.AnthropicFoundry() | anthropic.AsyncAnthropicFoundry():  # Subclasses of the next two.
            return Platform()
        case anthropic.Anthropic() | anthropic.AsyncAnthropic():
            return ClaudeApi()
    return Platform()


def _lies_in(place: str, region: str, geographies: Mapping[str, str]) -> bool:
    return place == region or (region in geographies and re.fullmatch(geographies[region], place) is not None)


@lru_cache
def _geography_of(model_id: str) -> str | None:
    decorated = _BEDROCK_ID.fullmatch(model_id)
    return decorated["geography"] if decorated else None


def _name_and_date(model_id: str) -> tuple[str, str | None]:
    plain = _PLAIN_ID.fullmatch(model_id)
    return (plain["name"], plain["date"] or _DATES.get(plain["name"])) if plain else (model_id, None)
