"""The manual's links lead somewhere, and the code that its contributors' pages name exists."""

import re
from pathlib import Path

import pytest

ROOT = Path(__file__).parents[1]
PAGES = sorted([*ROOT.glob("*.md"), *ROOT.glob("docs/*.md"), *ROOT.glob("[!.]*/README.md")])


def prose_of(page):
    return re.sub(r"```.*?```", "", page.read_text(), flags=re.DOTALL)


def anchors_of(page):
    """Return the anchors that GitHub gives a page's headings."""
    headings = re.findall(r"^#+ (.*)", prose_of(page), flags=re.MULTILINE)
    return {re.sub(r"[^\w -]", "", heading.lower()).replace(" ", "-") for heading in headings}


@pytest.mark.parametrize("page", PAGES, ids=lambda page: str(page.relative_to(ROOT)))
def test_every_link_leads_to_a_file_and_a_heading(page):
    broken = []
    for link in re.findall(r"\]\((?!https?:)([^)]+)\)", prose_of(page)):
        path, _, anchor = link.partition("#")
        target = page.parent / path if path else page
        if not target.exists() or (anchor and anchor not in anchors_of(target)):
            broken.append(link)
    assert broken == []


def test_the_readme_lists_every_page():
    readme = (ROOT / "README.md").read_text()
    assert [page.name for page in ROOT.glob("docs/*.md") if f"(docs/{page.name})" not in readme] == []


@pytest.mark.parametrize("name", ["architecture.md", "contributing.md"])
def test_the_classes_methods_and_files_that_a_page_names_exist(name):
    files = [*ROOT.glob("rayspec/**/*"), *ROOT.glob("tests/**/*"), ROOT / "benchmarks"]
    paths = [f"{path}/" if path.is_dir() else str(path) for path in files]
    source = "\n".join(path.read_text() for path in files if path.suffix == ".py")
    defined = set(re.findall(r"(?:class|def) (\w+)", source)) | set(re.findall(r"(\w+) ?[:=]", source))

    missing = []
    for code in re.findall(r"`([^`]+)`", prose_of(ROOT / "docs" / name)):
        if re.fullmatch(r"[A-Z][a-z]\w*(\.\w+)?", code) and not defined.issuperset(code.split(".")):
            missing.append(code)
        if re.fullmatch(r"[\w/]+(\.py|\.h|/)", code) and not any(path.endswith(f"/{code}") for path in paths):
            missing.append(code)
    assert missing == []
