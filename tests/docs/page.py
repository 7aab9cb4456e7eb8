"""The code blocks of a page of the manual, as a reader would use them."""

import re
from pathlib import Path

DOCS = Path(__file__).parents[2] / "docs"


def blocks(text):
    """Pairs of a language and its code, in order."""
    return re.findall(r"^```(\w+)\n(.*?)^```", text, re.MULTILINE | re.DOTALL)


def save(text, folder):
    """Writes each block that names its file in a comment on its first line, and applies each diff."""
    for language, code in blocks(text):
        if named := re.match(r"# (\w+\.(?:py|toml))\n", code):
            (folder / named[1]).write_text(code)
        elif language == "diff":
            lines = code.splitlines(keepends=True)
            old, new = ("".join(line[1:] for line in lines if line[0] in kept) for kept in (" -", " +"))
            (file,) = (file for file in folder.glob("*.py") if old in file.read_text())
            file.write_text(file.read_text().replace(old, new))
