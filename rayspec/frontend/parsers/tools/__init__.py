"""The formats of tool calls. To add one, write a `ToolFormat` in a file of its own and name it in `TOOL_FORMATS`."""

from rayspec.frontend.parsers.tools.gemma4 import Gemma4
from rayspec.frontend.parsers.tools.glm import Glm
from rayspec.frontend.parsers.tools.harmony import Harmony
from rayspec.frontend.parsers.tools.hermes import Hermes
from rayspec.frontend.parsers.tools.llama3 import Llama3
from rayspec.frontend.parsers.tools.mistral import Mistral
from rayspec.frontend.parsers.tools.qwen3_coder import Qwen3Coder
from rayspec.frontend.parsers.tools.tool_format import ToolFormat

# The names are vLLM's, except for harmony. Hermes is tried last, because other formats also use its tags.
TOOL_FORMATS: dict[str, type[ToolFormat]] = {
    "harmony": Harmony,
    "openai": Harmony,
    "gemma4": Gemma4,
    "qwen3_coder": Qwen3Coder,
    "qwen3_xml": Qwen3Coder,
    "glm45": Glm,
    "glm47": Glm,
    "mistral": Mistral,
    "llama3_json": Llama3,
    "hermes": Hermes,
}


def detect_tool_format(sample_prompt: str) -> ToolFormat | None:
    """Return the format of a prompt that shows a tool and a call of that tool, or None if the format is unknown."""
    for format_class in TOOL_FORMATS.values():
        tool_format = format_class.detect(sample_prompt)
        if tool_format:
            return tool_format
    return None
