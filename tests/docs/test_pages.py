"""Code in the manual is quoted from files that other tests run, and its links lead somewhere."""

import re
from pathlib import Path
from textwrap import dedent

import pytest

ROOT = Path(__file__).parents[2]
PAGES = [*ROOT.glob("*.md"), *ROOT.glob("docs/**/*.md"), *ROOT.glob("benchmarks/*.md")]
BLOCK = re.compile(r"^(?:<!-- from: (\S+) -->\n+)?```(\w*)\n(.*?)^```$", re.M | re.S)
each_page = pytest.mark.parametrize("page", PAGES, ids=lambda page: str(page.relative_to(ROOT)))


def find(excerpt, lines, first):
    """Where the excerpt ends in `lines`, at any indentation."""
    wanted, count = dedent(excerpt).strip("\n"), len(excerpt.strip("\n").splitlines())
    for start in range(first, len(lines)):
        if dedent("\n".join(lines[start : start + count])) == wanted:
            return start + count
    raise AssertionError(f"This is not in its source:\n{excerpt}")


def prose(page):
    return BLOCK.sub("", page.read_text())


def anchors(page):
    headings = re.findall(r"^#+ (.*)", prose(page), re.M)
    return {re.sub(r"[^\w\- ]", "", heading.lower()).replace(" ", "-") for heading in headings}


@each_page
def test_code_is_quoted_from_a_file(page):
    for source, language, code in BLOCK.findall(page.read_text()):
        assert source or language not in ("python", "toml", "json"), code
        if source:
            lines, position = (ROOT / source).read_text().splitlines(), 0
            for excerpt in re.split(r"^ *\.\.\.$", code, flags=re.M):
                position = find(excerpt, lines, position) if excerpt.strip() else position


@each_page
def test_links_resolve(page):
    for path, anchor in re.findall(r"\]\((?!https?:)([^)#]*)#?([^)]*)\)", prose(page)):
        target = page.parent / path if path else page
        assert target.exists(), path
        assert not anchor or anchor in anchors(target), f"{path}#{anchor}"


def test_the_readme_links_to_every_page():
    readme = (ROOT / "README.md").read_text()
    pages = [str(page.relative_to(ROOT)) for page in ROOT.glob("docs/**/*.md")]
    assert [page for page in pages if f"]({page})" not in readme] == []
