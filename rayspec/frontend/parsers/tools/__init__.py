"""The formats of tool calls. To add one, write a `ToolFormat` in a file of its own and name it in `TOOL_FORMATS`."""

from rayspec.frontend.parsers.tools.gemma4 import Gemma4
from rayspec.frontend.parsers.tools.glm import Glm
from rayspec.frontend.parsers.tools.harmony import Harmony
from rayspec.frontend.parsers.tools.hermes import Hermes
from rayspec.frontend.parsers.tools.llama3 import Llama3
from rayspec.frontend.parsers.tools.mistral import Mistral
from rayspec.frontend.parsers.tools.qwen3_coder import Qwen3Coder
from rayspec.frontend.parsers.tools.tool_format import ToolFormat

# The names are vLLM's, except for harmony. They are tried in this order, since others have Hermes's tags too.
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


def recognise(sample: str) -> ToolFormat | None:
    """Find the format of a prompt that shows a tool and a call of it."""
    return next(filter(None, (kind.of(sample) for kind in TOOL_FORMATS.values())), None)
