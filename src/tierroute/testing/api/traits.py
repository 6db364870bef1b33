"""How each model behaves, beyond the prices and limits in the model table."""

from dataclasses import dataclass, replace


@dataclass(frozen=True, kw_only=True)
class Traits:
    """What one model accepts, and how it behaves."""

    thinking_modes: tuple[str, ...]
    thinks_by_default: bool = False
    forced_tool_choice: bool = True
    prefill: bool = False
    system_messages: bool = False
    checks_prefix: bool = False
    standard_keywords_only: bool = False
    max_strict_tools: int = 20
    limits_parameters: bool = True
    regional_pricing: bool = True
    min_cached_tokens: int = 1024
    tool_prompt_tokens: int = 496


_V4_5 = Traits(thinking_modes=("disabled", "enabled"), prefill=True, regional_pricing=False, min_cached_tokens=4096)
_V4_6 = Traits(thinking_modes=("disabled", "enabled", "adaptive"), tool_prompt_tokens=497)
_V4_7 = Traits(thinking_modes=("disabled", "adaptive"))
_V5 = replace(_V4_7, thinks_by_default=True, system_messages=True, min_cached_tokens=512, tool_prompt_tokens=286)
# Only newer accounts get the prefix check on 5.5 models. Code that must work on any key has to pass it.
_V5_5 = replace(_V5, thinking_modes=("adaptive",), forced_tool_choice=False, checks_prefix=True)
_STRICTEST = replace(_V5_5, standard_keywords_only=True)
_V5_6 = replace(_STRICTEST, max_strict_tools=256, limits_parameters=False)
_OTHER = replace(_V5_6, thinking_modes=("disabled", "adaptive"))

_TRAITS = {
    "claude-haiku-4-5": _V4_5,
    "claude-haiku-5-5": replace(_V5, checks_prefix=True),
    "claude-sonnet-4-5": replace(_V4_5, min_cached_tokens=1024),
    "claude-sonnet-4-6": _V4_6,
    "claude-sonnet-5": replace(_V5, min_cached_tokens=1024, tool_prompt_tokens=354),
    "claude-sonnet-5-5": replace(_V5_5, thinking_modes=("adaptive", "between_tools")),
    "claude-opus-4-5": _V4_5,
    "claude-opus-4-6": replace(_V4_6, min_cached_tokens=4096),
    "claude-opus-4-7": replace(_V4_7, min_cached_tokens=2048, tool_prompt_tokens=675),
    "claude-opus-4-8": replace(_V4_7, system_messages=True, tool_prompt_tokens=290),
    "claude-opus-5": _V5,
    "claude-opus-5-5": _V5_5,
    "claude-fable-5": _V5,
    "claude-mythos-5": _V5,
    **dict.fromkeys(("claude-fable-5-1", "claude-fable-5-2", "claude-mythos-5-1", "claude-mythos-5-2"), _STRICTEST),
}


def traits_of(model_id: str) -> Traits:
    """Any model not listed follows the rules of the 5.6 models, which are the newest.

    Only Claude's own are taken to refuse having their thinking turned off.
    """
    return _TRAITS.get(model_id, _V5_6 if "claude-" in model_id else _OTHER)
