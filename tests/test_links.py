"""Relative links and anchors in the manual, resolved as GitHub resolves them."""

import re
from pathlib import Path
from urllib.parse import unquote, urlsplit

import pytest
from markdown_it import MarkdownIt

REPO = Path(__file__).parents[1]
PAGES = [REPO / "README.md", REPO / "CHANGELOG.md", *sorted((REPO / "docs").glob("*.md"))]


def tokens(page):
    return MarkdownIt().enable("table").parse(page.read_text("utf-8"))


def anchors(page):
    blocks = tokens(page)
    titles = [blocks[at + 1].content for at, block in enumerate(blocks) if block.type == "heading_open"]
    return {re.sub(r"[^\w -]", "", title.lower()).replace(" ", "-") for title in titles}


def broken_links(page):
    spans = [span for block in tokens(page) for span in block.children or []]
    for link in filter(None, (span.attrs.get("href") or span.attrs.get("src") for span in spans)):
        scheme, _, path, _, anchor = urlsplit(unquote(link))
        target = page.parent / path if path else page
        if not scheme and (not target.exists() or (anchor and anchor not in anchors(target))):
            yield link


@pytest.mark.parametrize("page", PAGES, ids=lambda page: page.name)
def test_every_link_leads_somewhere(page):
    assert list(broken_links(page)) == []


def test_a_missing_file_image_or_anchor_is_noticed(tmp_path):
    page = tmp_path / "a.md"
    page.write_text("## The `plan`\n[ok](a.md#the-plan) [x](#plan) [y](b.md) ![z](c.png) `[code](d.md)`")
    assert list(broken_links(page)) == ["#plan", "b.md", "c.png"]
