import re

import pytest

from tests.support.cluster import ROOT

README = ROOT / "README.md"
MANUAL = sorted(ROOT.glob("docs/**/*.md"))
EXAMPLES = sorted(ROOT.glob("examples/*/README.md"))


def prose_of(page):
    return re.sub(r"(?s)```.*?```", "", page.read_text())


def links_in(page):
    """Each link's file or folder, with its anchor."""
    for path, anchor in re.findall(r"\]\((?!https?:)([^)#]*)#?([^)]*)\)", prose_of(page)):
        yield (page.parent / path).resolve() if path else page, anchor


def anchors_in(page):
    headings = re.findall(r"(?m)^#+ (.*)", prose_of(page))
    return {re.sub(r"[^\w -]", "", heading).lower().replace(" ", "-") for heading in headings}


@pytest.mark.parametrize(
    "page", [README, ROOT / "CHANGELOG.md", *MANUAL, *EXAMPLES], ids=lambda page: str(page.relative_to(ROOT))
)
def test_every_link_leads_to_a_file_and_to_a_heading_in_it(page):
    for target, anchor in links_in(page):
        assert target.exists()
        assert not anchor or anchor in anchors_in(target), target


def test_the_readme_links_to_every_page_and_example():
    assert {*MANUAL, *(page.parent for page in EXAMPLES)} <= {target for target, _ in links_in(README)}
