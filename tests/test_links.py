"""Every link between the project's pages leads to a file, and to a heading in it."""

import re
from collections import Counter
from pathlib import Path

ROOT = Path(__file__).parents[1]


def prose(page):
    return re.sub(r"(?ms)^ *```.*?^ *```", "", page.read_text())


def anchors(page):
    """As GitHub makes them: a heading that repeats gets -1, -2 and so on."""
    headings = re.findall(r"(?m)^#+ (.*)", prose(page))
    counts = Counter(re.sub(r"[^\w\- ]", "", heading.lower()).replace(" ", "-") for heading in headings)
    return {f"{slug}-{n}" if n else slug for slug, count in counts.items() for n in range(count)}


def broken_links(page):
    for link in re.findall(r"\]\((?!\w+:)([^)\s]+)\)", re.sub(r"`[^`\n]*`", "", prose(page))):
        file, _, anchor = link.partition("#")
        target = page.parent / file if file else page
        if not target.exists() or (anchor and anchor not in anchors(target)):
            yield f"{page.name}: {link}"


def test_every_link_of_the_manual_leads_somewhere():
    pages = [*ROOT.glob("*.md"), *ROOT.glob("docs/*.md")]
    assert [link for page in pages for link in broken_links(page)] == []


def test_a_missing_page_and_a_missing_heading_are_found(tmp_path):
    page = tmp_path / "a.md"
    page.write_text("# The `try` command\n[a](#the-try-command) [b](b.md) [c](a.md#gone) [d](https://example.com)\n")
    assert list(broken_links(page)) == ["a.md: b.md", "a.md: a.md#gone"]
