"""Every link between the Markdown files, and every page that the source names, leads somewhere."""

import re

from tests.support import ROOT

PAGES = sorted([*ROOT.glob("*.md"), *ROOT.glob("docs/**/*.md")])
SOURCE_FOLDERS = ("benchmarks", "configs", "examples", "hooks", "npu_probe", "tests")
SOURCE_SUFFIXES = {".c", ".h", ".html", ".js", ".json", ".py", ".sh", ".toml", ".yaml"}


def prose(page):
    return re.sub(r"^```.*?^```", "", page.read_text(encoding="utf-8"), flags=re.M | re.S)


def resolves(file, anchor):
    if not anchor or not file.exists():
        return file.exists()
    headings = re.findall(r"^#+ (.+)", prose(file), re.M)
    return anchor in {re.sub(r"[^\w -]", "", heading).lower().replace(" ", "-") for heading in headings}


def links(page):
    for path, anchor in re.findall(r"\]\((?!https?:)([^)#]*)#?([^)]*)\)", prose(page)):
        yield (page.parent / path).resolve() if path else page, anchor


def test_every_link_and_anchor_resolves():
    assert [(page.name, *link) for page in PAGES for link in links(page) if not resolves(*link)] == []


def test_every_page_and_picture_is_linked():
    linked = {file for page in PAGES for file, _ in links(page) if file != page}
    assert [file for file in ROOT.glob("docs/**/*.*") if file not in linked] == []


def test_every_file_that_a_page_names_exists():
    pattern = r"`((?:benchmarks|configs|examples|tests)/[\w/.]+|npu_probe/[\w/]+\.py|npu_probe/\w+/[\w/]+)`"
    named = [(page.name, path) for page in PAGES for path in re.findall(pattern, prose(page))]
    assert named
    assert [(page, path) for page, path in named if not (ROOT / path).exists()] == []


def test_every_page_that_the_source_names_exists():
    files = [file for name in SOURCE_FOLDERS for file in (ROOT / name).rglob("*") if file.suffix in SOURCE_SUFFIXES]
    named = [
        (file, path, anchor)
        for file in (*files, ROOT / "Makefile", ROOT / "pyproject.toml")
        for path, anchor in re.findall(r"(?<![\w/])(docs/[\w/]+\.\w+)#?([\w-]*)", file.read_text(encoding="utf-8"))
    ]
    assert named
    assert [(file, path) for file, path, anchor in named if not resolves(ROOT / path, anchor)] == []
