"""What one template does with a conversation, as `probe` finds it."""

from dataclasses import dataclass
from typing import Literal

from rollout_farm.tokens.formats.base import ToolFormat
from rollout_farm.tokens.formats.json_calls import Hermes
from rollout_farm.tokens.reasoning import Channels


@dataclass(frozen=True, slots=True)
class TemplateTraits:
    content_lists: bool = False
    """It takes content only as a list of parts."""
    first_system: bool = True
    """It prints a leading system message."""
    later_system: bool = True
    """It prints further system messages where they stand."""
    alternates: bool = False
    """It needs user and assistant to take turns."""
    empty_replies: bool = True
    """It accepts an assistant turn that says nothing."""
    verbatim_roles: tuple[str, ...] = ()
    """The roles whose text it never trims."""
    image_token: str | None = None

    shows_tools: bool = False
    describes_tools: bool = False
    """It is the tool format that shows them, in the system prompt."""
    tool_format: ToolFormat | None = None
    arguments: Literal["object", "string", "either"] | None = None
    """How it takes the arguments of earlier calls. None if it leaves those calls out."""
    names_in_ids: bool = False
    """Of an earlier call it prints the id in place of the name, as Kimi K2's does."""
    parallel_calls: bool = True
    text_after_results: bool = False
    """It prints the text of a turn only after the results of that turn's calls, as Gemma 4's does."""
    tool_role: bool = True
    """It prints tool results."""
    call_ending: str | None = None
    """What it prints between a call's last argument and the end token."""
    tools_in_later_turns: bool = False
    """The tool list affects more than the start of the prompt."""

    end_token: str | None = None
    """What ends a reply. None where the next turn's role token does, as in GLM."""
    thinking_tags: tuple[str, str] | None = None
    channels: Channels | None = None
    reasoning_key: str | None = None
    """The key of a message that it reads reasoning from; "content" if between the tags."""
    drops_reasoning: Literal["never", "at_user", "always"] = "never"

    @property
    def history_format(self) -> ToolFormat:
        """How earlier calls are written, even for a template whose own format is unknown."""
        return self.tool_format or Hermes("hermes")
