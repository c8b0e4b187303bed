import re
from collections import Counter
from itertools import groupby
from pathlib import Path

ROOT = Path(__file__).parents[2]
MOST_FILES = 16


def test_a_runs_path_never_comes_back_to_a_folder():
    page = (ROOT / "docs/architecture.md").read_text()
    rows = "".join(re.findall(r"^\| \d+ \|.*", page, re.MULTILINE))
    files = [ROOT / "docs" / link for link in re.findall(r"\]\((.+?\.py)\)", rows)]
    assert len(files) > 10
    assert [file for file in files if not file.exists()] == []
    visits = [folder for folder, _ in groupby(file.parent for file in files)]
    assert len(visits) == len(set(visits))


def test_each_folder_of_the_source_can_be_taken_in_at_a_glance():
    files = [file for file in ROOT.glob("packages/*/src/**/*.py") if file.name != "__init__.py"]
    sizes = Counter(str(file.parent.relative_to(ROOT)) for file in files)
    assert {folder: size for folder, size in sizes.items() if size > MOST_FILES} == {}
