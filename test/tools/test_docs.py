import re
from pathlib import Path

import pytest
from support import run_python

ROOT = Path(__file__).parents[2]
SAMPLES = {
    f"{page.stem}-{number}": code
    for page in [ROOT / "README.md", *sorted(ROOT.glob("docs/*.md"))]
    for number, code in enumerate(re.findall(r"```python\n(.*?)```", page.read_text("utf-8"), re.S))
}


@pytest.mark.parametrize("name", SAMPLES)
def test_a_sample_in_the_docs_runs(name, tmp_path):
    program = f"import os\nos.chdir({str(tmp_path)!r})\n{SAMPLES[name]}\nprint('done')"
    assert run_python(program).endswith("done\n")
