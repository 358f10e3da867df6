"""Names each link of the manual, and each mention of one of its pages, that leads nowhere.

Messages, comments and the page name the manual's pages too, and no compiler follows those.
"""

import re
import subprocess
import sys
from collections.abc import Iterator
from pathlib import Path

ROOT = Path(__file__).resolve().parents[1]
CODE_BLOCK = re.compile(r"^```.*?^```", re.MULTILINE | re.DOTALL)
HEADING = re.compile(r"^#+ (.*)", re.MULTILINE)
RELATIVE_LINK = re.compile(r"\]\((?!\w+:)([^)]+)\)")
MENTION = r"docs/[a-z-]+\.md(#[a-z0-9-]+)?"


def git(*arguments: str) -> list[str]:
    return subprocess.check_output(["git", *arguments], cwd=ROOT, text=True).splitlines()


def prose(page: Path) -> str:
    return CODE_BLOCK.sub("", page.read_text(encoding="utf-8"))


def anchors(page: Path) -> set[str]:
    """The ids that GitHub gives its headings."""
    headings = HEADING.findall(prose(page))
    return {re.sub(r"[^\w -]", "", it.lower()).replace(" ", "-") for it in headings}


def links() -> Iterator[tuple[str, Path, str]]:
    """Each as the file that has it, its target and its anchor."""
    for page in git("ls-files", "*.md"):
        for link in RELATIVE_LINK.findall(prose(ROOT / page)):
            path, _, anchor = link.partition("#")
            yield page, (ROOT / page).parent / path if path else ROOT / page, anchor
    # A test may ask for a page that does not exist.
    for line in git("grep", "-IoE", MENTION, "--", ":!*.md", ":!*/tests/*"):
        source, _, mention = line.rpartition(":")
        path, _, anchor = mention.partition("#")
        yield source, ROOT / path, anchor


def faults() -> Iterator[str]:
    for source, target, anchor in links():
        name = target.resolve().relative_to(ROOT)
        if not target.exists():
            yield f"{source}: there is no {name}"
        elif anchor and anchor not in anchors(target):
            yield f"{source}: {name} has no heading #{anchor}"


if __name__ == "__main__":
    sys.exit("\n".join(sorted(set(faults()))) or None)
