"""The manual's links, and the code's mentions of its pages."""

import re

import pytest
from conftest import ROOT

PAGES = [ROOT / "README.md", ROOT / "CHANGELOG.md", *sorted(ROOT.glob("docs/*.md"))]


def prose(page):
    return re.sub(r"```.*?```", "", page.read_text(), flags=re.S)


def anchors(page):
    """As GitHub makes them."""
    headings = re.findall(r"^#+ (.*)", prose(page), re.M)
    return {re.sub(r"[^\w -]", "", heading.lower()).replace(" ", "-") for heading in headings}


def resolves(page, link):
    name, _, anchor = link.partition("#")
    target = page.parent / name if name else page
    return target.exists() and (not anchor or anchor in anchors(target))


@pytest.mark.parametrize("page", PAGES, ids=lambda page: page.name)
def test_links_resolve(page):
    links = re.findall(r"\]\((?!https://)([^)]+)\)", prose(page))
    assert [link for link in links if not resolves(page, link)] == []


def test_the_readme_links_every_page():
    assert [p.name for p in PAGES[1:] if f"]({p.relative_to(ROOT)})" not in prose(PAGES[0])] == []


def test_pages_that_the_code_names_exist():
    missing = [
        (path.name, name)
        for folder in ("bench", "examples", "include", "python", "src")
        for path in (ROOT / folder).rglob("*")
        if path.suffix in (".c", ".cuh", ".h", ".py")
        for name in re.findall(r"docs/[\w-]+\.md", path.read_text())
        if not (ROOT / name).exists()
    ]
    assert missing == []
