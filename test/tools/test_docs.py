import re
from pathlib import Path

import pytest
from scripts import api_reference
from support import run_python

ROOT = Path(__file__).parents[2]
PAGES = [ROOT / "README.md", *sorted(ROOT.glob("docs/**/*.md"))]


def name_of(page):
    return str(page.relative_to(ROOT))


def samples_in(page):
    """Each block is a program, except in the tour, whose blocks are one session."""
    blocks = re.findall(r"```python\n(.*?)```", page.read_text("utf-8"), re.S)
    return ["\n".join(blocks)] if page.name == "tour.md" else blocks


SAMPLES = {
    f"{name_of(page)}-{number}": code
    for page in PAGES
    for number, code in enumerate(samples_in(page))
}


@pytest.mark.parametrize("name", SAMPLES)
def test_a_sample_in_the_docs_runs(name, tmp_path):
    program = f"import os\nos.chdir({str(tmp_path)!r})\n{SAMPLES[name]}\nprint('done')"
    assert run_python(program).endswith("done\n")


def test_the_reference_is_that_of_the_docstrings():
    assert api_reference.PAGE.read_text("utf-8") == api_reference.page()


@pytest.mark.parametrize("page", PAGES, ids=name_of)
def test_links_lead_somewhere(page):
    def anchors(path):
        headings = re.findall(r"^#+ (.*)", path.read_text("utf-8"), re.M)
        return {re.sub(r"[^\w -]", "", each).lower().replace(" ", "-") for each in headings}

    for target, anchor in re.findall(r"]\((?!http)([^)#]*)#?([^)]*)\)", page.read_text("utf-8")):
        path = page.parent / target if target else page
        assert path.exists() and (not anchor or anchor in anchors(path)), (target, anchor)
