"""docs/api.md says what the source does."""

import re

from api_page import PAGE, ROOT, render


def test_the_page_is_current():
    assert PAGE.read_text() == render(), "Run `python tests-integration/api_page.py`."


def test_every_pinned_name_and_member_is_on_the_page():
    entries = re.findall(r"### `(\w+)`\n\n(.*)\n\n```text\n([^`]*)", PAGE.read_text())

    def with_bases(code):
        bases = re.findall(r"\w+", code.partition("\n")[0])[2:] if code[:5] == "class" else []
        bases += re.findall(r"^\w+ = (\w+)$", code)
        return code + "".join(with_bases(other) for name, _, other in entries if name in bases)

    pinned = ROOT / "packages" / "calfkit-core" / "tests" / "public_api.txt"
    for path, *members in map(str.split, pinned.read_text().splitlines()):
        module, _, name = path.rpartition(".")
        [code] = [
            code for found, where, code in entries if found == name and f"`{module}`" in where
        ]
        declared = re.findall(r"^    (?:async def |def )?(\w+)", with_bases(code), re.MULTILINE)
        assert set(members) <= set(declared), path
