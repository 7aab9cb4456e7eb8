"""How models write tool calls. A new format is one class, and one line here."""

from rollout_farm.tokens.formats.base import ToolFormat
from rollout_farm.tokens.formats.json_calls import Granite, Hermes, Llama3
from rollout_farm.tokens.formats.xml_calls import Glm, Qwen3Coder

FORMATS: dict[str, ToolFormat] = {
    "hermes": Hermes(),
    "qwen3-coder": Qwen3Coder(),
    "glm": Glm(),
    "llama3": Llama3(),
    "granite": Granite(),
}
