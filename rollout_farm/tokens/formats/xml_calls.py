"""Formats that write each argument between tags."""

import re
from collections.abc import Sequence

from rollout_farm.tokens.formats.base import WrittenCall
from rollout_farm.tokens.formats.json_objects import CALL_START, read_arguments, read_objects
from rollout_farm.tokens.formats.marked import MarkedFormat, Reading, broken
from rollout_farm.tokens.formats.tagged_values import ArgumentTags, spelled
from rollout_farm.trace.messages import Tools

_QUOTED_NAME = r"""\s*+["']?([^"'<>\s]*+)["']?\s*+"""
_NAMED_KEY = r"""\s++name\s*+=\s*+(?P<key>"[^"<>\n]*+"|[^\s<>]++)"""
_DSML = "\uff5cDSML\uff5c"


class _XmlFormat(MarkedFormat):
    named = re.compile(_QUOTED_NAME + r"(?:>|(?=<)|\Z)")
    """Finds the name at the start of a body."""
    tags: ArgumentTags

    def read_body(self, body: str, closed: bool, tools: Tools) -> Reading:
        # These models have all seen other models' calls, and now and then they write JSON.
        if re.match(CALL_START, body):
            return read_objects(body, closed)
        if not (name := self.named.match(body)):
            return [broken("", body)], ""
        rest = body[name.end() :]
        if rest.lstrip().startswith("{"):
            return read_arguments(name[1], rest, closed)
        return [self.tags.read(name[1], rest, closed, tools)], ""

    def ends_in_value(self, body: str, calls: Sequence[WrittenCall]) -> bool:
        return self._depth(body) > 0


class Qwen3Coder(_XmlFormat):
    """Also Qwen3.5 and Nemotron 3: `<tool_call><function=ls><parameter=path>.</parameter></function></tool_call>`."""

    opening = "<tool_call>"
    opens = r"<tool_call>|<function(?:=| name=)"
    closes = "</function>|</tool_call>"
    head = r"<parameter=|" + CALL_START
    tags = ArgumentTags(r"<parameter=(?P<key>[^<>\n]*+)>", "</parameter>", own_lines=True)
    value_tag = tags.tag

    def write(self, calls: Sequence[WrittenCall]) -> str:
        return "\n".join(
            f"<tool_call>\n<function={call.name}>\n"
            + "".join(f"<parameter={key}>\n{value}\n</parameter>\n" for key, value, _ in spelled(call))
            + "</function>\n</tool_call>"
            for call in calls
        )


class Glm(_XmlFormat):
    """GLM-4.5 and later: `<tool_call>ls<arg_key>path</arg_key><arg_value>.</arg_value></tool_call>`."""

    opening = opens = "<tool_call>"
    closes = "</tool_call>"
    head = bare = r"(?<![\w.-])[\w.-]++\s*+<arg_key>"
    named = re.compile(r"([^\n<{]*?) ?(?=[\n<{]|\Z)")
    tags = ArgumentTags(r"<arg_key>(?P<key>[^<]*+)</arg_key>\s*+(?:<arg_value>)++", "</arg_value>")
    value_tag = tags.tag

    def write(self, calls: Sequence[WrittenCall]) -> str:
        return "\n".join(
            f"<tool_call>{call.name}\n"
            + "".join(f"<arg_key>{key}</arg_key>\n<arg_value>{value}</arg_value>\n" for key, value, _ in spelled(call))
            + "</tool_call>"
            for call in calls
        )


class _InvokeFormat(_XmlFormat):
    """`<invoke name="ls"><parameter name="path">.</parameter></invoke>`, in a list. Each maker has its own prefix."""

    prefix = ""
    typed = False
    """Each argument says whether it is a string."""

    def __init__(self, name: str) -> None:
        super().__init__(name)
        prefix = re.escape(self.prefix.rstrip()) + " ?"
        section = rf"(?:{re.escape(self.opening[1:-1])}|{prefix}(?:function_|tool_)?calls)>"
        self.opens = rf"<{section}|<{prefix}invoke\s++name\s*+="
        self.closes = rf"</{section}|</{prefix}invoke>"
        self.head = f"<{prefix}parameter"
        typed = r"""(?:\s++string=["']?(?P<string>true|false)["']?)?"""
        self.tags = ArgumentTags(rf"<{prefix}parameter{_NAMED_KEY}{typed}\s*+>", f"</{prefix}parameter>")
        self.value_tag = self.tags.tag

    def write(self, calls: Sequence[WrittenCall]) -> str:
        lines = [self.opening]
        for call in calls:
            lines.append(f'<{self.prefix}invoke name="{call.name}">')
            for key, value, is_string in spelled(call):
                kind = f' string="{str(is_string).lower()}"' * self.typed
                lines.append(f'<{self.prefix}parameter name="{key}"{kind}>{value}</{self.prefix}parameter>')
            lines.append(f"</{self.prefix}invoke>")
        return "\n".join([*lines, f"</{self.opening[1:]}"])


class MiniMaxM2(_InvokeFormat):
    opening = "<minimax:tool_call>"


class DeepSeekV32(_InvokeFormat):
    opening = f"<{_DSML}function_calls>"
    prefix = _DSML
    typed = True


class DeepSeekV4(DeepSeekV32):
    opening = f"<{_DSML}tool_calls>"


class DeepSeekV41(DeepSeekV32):
    opening = f"<{_DSML} calls>"
    prefix = f"{_DSML} "


class Muse(_InvokeFormat):
    """Each call is a message of its own, addressed to the tool."""

    opening = "<atem:function_calls>"
    prefix = "atem:"

    def __init__(self, name: str) -> None:
        super().__init__(name)
        self.opens += r"|(?:<\|start\|>assistant|\A) to=[^<]*+(?:<\|message\|>)?"
        self.closes += r"|<\|eo[mt]\|>"

    def write(self, calls: Sequence[WrittenCall]) -> str:
        write_one = super().write
        return "<|eom|><|start|>assistant".join(f" to={call.name}<|message|>{write_one([call])}" for call in calls)
