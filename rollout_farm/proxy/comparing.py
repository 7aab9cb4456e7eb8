"""Whether what an agent sends now says the same as what it sent in the recorded play.

Only differences that are known to be cosmetic pass. Taking a real one for cosmetic would score an agent in a world
that is not the one it has seen, while the other mistake costs only a fresh start.
"""

import re
from collections.abc import Iterator
from itertools import takewhile

import msgspec

from rollout_farm.proxy.renaming import SESSION_LIST, Names
from rollout_farm.trace.graph import echoes
from rollout_farm.trace.messages import Message, Text, Tools

_MONTHS = "January February March April May June July August September October November December"
_MONTH = "(?:{})".format("|".join(f"{name[:3]}(?:{name[3:]})?" for name in _MONTHS.split()))
_DAY = r"(?:(?:Mon|Tue|Wed|Thu|Fri|Sat|Sun)(?:[a-z]{0,3}day)?,? +)?"
_CLOCK = r"\d\d?:\d\d(?::\d\d(?:[.,]\d+)?)?(?: ?[AP]M)?(?:Z| ?[+-]\d\d:?\d\d)?"
_COSMETIC = re.compile(
    r"(?:\b|(?<=\\[nt]))(?:"
    + "|".join(
        (
            rf"{_DAY}20\d\d[-/]\d\d[-/]\d\d(?:[T ]{_CLOCK})?",
            rf"{_DAY}\d\d?[ /-]{_MONTH}[ /-]20\d\d(?:[: ]{_CLOCK})?",
            rf"{_DAY}{_MONTH} +\d\d?(?: +{_CLOCK}(?: [A-Z]{{3,4}})?)?(?:,? +20\d\d)?",
            rf"{_MONTH} 20\d\d",
            _CLOCK,
            r"(?:\d+m ?)?\d+\.\d+ ?(?:s|secs?|seconds?)",
            r"\d+(?:\.\d+)? ?(?:ms|µs|[kKMG]i?B/s|it/s)",
            r"(?:in|took|after|elapsed:?) (?:\d+m ?)?\d+ ?(?:s|seconds?)",
            r"(?:duration|elapsed)\w*\\?\"?[:=] ?\d+(?:\.\d+)?",
            r"at 0x[0-9a-f]{6,}",
            # These are Codex's.
            r"Chunk ID: \w+",
            r"Original token count: \d+",
            r'nickname\\?": ?\\?"[\w ]+',
        )
    )
    + r")\b"
)
_PADDING = re.compile(r"(?<=\S ) +(?=[\d…])|^ +(?=\d)|(?<====)=+", re.MULTILINE)
"""What lines up a column of numbers, or centres a heading."""
_PROCESS_TREE = re.compile(r"(?<=── proc/)(?:\n│ +[├└]── .*)+")
"""Kimi Code shows the model its working folder, which may be the root."""
_DIGITS = re.compile(r"\d+")

_COMMAND_KEYS = ("command", "cmd", "keystrokes")
_BETWEEN_COMMANDS = re.compile(r"&&|\|\||[;\n]")
_SILENT = re.compile(r"|(?:sleep|cd|kill|disown)\b[^$`]*|echo [^$`]*|echo \$[!$] *>.*")
_PRINTS_PIDS = re.compile(r"echo [^$`]*(?:\$[!$][^$`]*)+|(?:ps|pgrep|pidof|jobs|lsof|ss)\b[^$`]*")
_WALKS_FOLDERS = re.compile(r"(?:find|rg|grep(?: -\w+)* -\w*[rR]\w*) (?!.*\b(?:sort|shuf|cat)\b).*")
_EXCERPT = 60


def difference(recorded: Message, sent: Message, reply: Message | None, names: Names) -> str | None:
    """None if there is no real one. `reply` is the latest before them, and `names` learns what has a new name."""
    if sent.role != recorded.role or sent.tool_call_id != recorded.tool_call_id:
        return f"a message of the role {sent.role} stands where another, of the role {recorded.role}, was recorded"
    if sent.role == "assistant":
        return None if echoes(sent, recorded) else _excerpts(_spelled(recorded), _spelled(sent))
    if _attachments(sent) != _attachments(recorded):
        return "an image is not the recorded one"
    names.learn(recorded.text, sent.text)
    before, now = _plain(recorded.text), _plain(names.as_recorded(sent.text))
    if before == now:
        return None
    commands = [command for command in _commands(reply) if not _SILENT.fullmatch(command)]
    if commands and all(map(_WALKS_FOLDERS.fullmatch, commands)) and sorted(_lines(before)) == sorted(_lines(now)):
        return None  # Each file system lists a folder in an order of its own.
    if commands and all(map(_PRINTS_PIDS.fullmatch, commands)) and _DIGITS.split(before) == _DIGITS.split(now):
        for old, new in zip(_lines(before), _lines(now), strict=True):
            pairs = zip(_DIGITS.findall(old), _DIGITS.findall(new), strict=True)
            if pid := next((pair for pair in pairs if pair[0] != pair[1]), None):
                names.add("pid", *pid)
        return None
    return _excerpts(before, now)


def difference_of_tools(recorded: Tools, sent: Tools, names: Names) -> str | None:
    if recorded.digest == sent.digest:
        return None
    before, now = (
        msgspec.json.encode(sorted(tools.items, key=lambda tool: tool.name)).decode() for tools in (recorded, sent)
    )
    before, now = _plain(before), _plain(names.as_recorded(now))
    return None if before == now else f"in the list of tools, {_excerpts(before, now)}"


def _plain(text: str) -> str:
    text = SESSION_LIST.sub(lambda found: " ".join(sorted(re.findall(r"\w+", found[0]))), text)
    return _PADDING.sub("", _COSMETIC.sub("…", _PROCESS_TREE.sub("", text)))


def _lines(text: str) -> list[str]:
    """Some agents give a command's output as JSON."""
    return re.split(r'\n|\\n|"output": "', text)


def _attachments(message: Message) -> list[object]:
    return [part for part in message.content if not isinstance(part, Text)]


def _spelled(reply: Message) -> str:
    return reply.text + "".join(call.name + call.arguments for call in reply.tool_calls)


def _commands(reply: Message | None) -> Iterator[str]:
    """The shell commands whose output it may have seen. Any other call stands as its tool's name."""
    if reply is None:
        return
    for name, arguments in [(call.name, call.arguments) for call in reply.tool_calls] or [("text", reply.text)]:
        try:
            lines = list(_command_lines(msgspec.json.decode(arguments)))
        except (ValueError, RecursionError):
            lines = []
        for line in lines or [f"[{name}]"]:
            for command in _BETWEEN_COMMANDS.split(line):
                *background, last = f"{command} ".split("& ")
                yield from (each for each in background if ">" not in each)
                yield last.strip()


def _command_lines(value: object) -> Iterator[str]:
    if isinstance(value, list):
        for item in value:
            yield from _command_lines(item)
    elif isinstance(value, dict):
        for key, item in value.items():
            yield from [item] if key in _COMMAND_KEYS and isinstance(item, str) else _command_lines(item)


def _excerpts(before: str, now: str) -> str:
    same = sum(1 for _ in takewhile(bool, map(str.__eq__, before, now)))
    start = max(same - _EXCERPT // 2, 0)
    return f"{now[start : start + 2 * _EXCERPT]!r} stands where {before[start : start + 2 * _EXCERPT]!r} was recorded"
