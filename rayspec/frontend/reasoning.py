"""How thinking models mark their reasoning, and how a request steers it."""

from typing import Any

from rayspec.frontend.conversation import Reasoning
from rayspec.protocol import Thinking

_THINK = Thinking("<think>", "</think>")
# The names are vLLM's.
REASONING_PARSERS = {
    **dict.fromkeys(("qwen3", "deepseek_r1", "deepseek_v3", "glm45", "olmo3"), _THINK),
    "mistral": Thinking("[THINK]", "[/THINK]"),
    "seed_oss": Thinking("<seed:think>", "</seed:think>"),
}

# For the templates that do not read `reasoning_effort` themselves. A higher effort has no limit.
_BUDGETS = {"minimal": 256, "low": 1024, "medium": 4096}


def tags_in(template: str) -> Thinking | None:
    """The reasoning tags that a chat template mentions."""
    return next((tags for tags in REASONING_PARSERS.values() if tags.end in template or tags.start in template), None)


def template_options(reasoning: Reasoning) -> dict[str, Any]:
    """The variables with which chat templates turn thinking on or off."""
    if reasoning.effort is None and not reasoning.budget:
        return {}
    on = reasoning.effort != "none"
    effort = {"reasoning_effort": reasoning.effort} if on and reasoning.effort else {}
    return {"enable_thinking": on, "thinking": on, **effort}


def thinking_after(prompt: str, begun: str, tags: Thinking, reasoning: Reasoning, template: str) -> Thinking | None:
    """How the answer to a prompt may think. None if it is past that. `begun` is the part of it that the prompt has."""
    tail = prompt.rstrip()
    is_open = tail.endswith(tags.start) or begun.rfind(tags.start) > begun.rfind(tags.end)
    if not is_open and (begun.strip() or tail.endswith(tags.end)):
        return None
    budget = 0 if reasoning.effort == "none" else reasoning.budget
    if budget is None and "reasoning_effort" not in template:
        budget = _BUDGETS.get(reasoning.effort or "")
    return Thinking(tags.start, tags.end, is_open, budget)
