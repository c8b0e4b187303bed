"""A line of `.env` sets what its author meant, or is refused by its number."""

import os

import pytest

from calfkit_cli.output.problems import UsageProblem
from calfkit_cli.settings.environment import load_env


@pytest.fixture
def load(tmp_path, monkeypatch):
    def load(content):
        monkeypatch.setattr(os, "environ", {"SET_BEFORE": "1"})
        path = tmp_path / ".env"
        path.write_bytes(content if isinstance(content, bytes) else content.encode())
        load_env(path)
        return os.environ

    return load


@pytest.mark.parametrize("line_end", ["\n", "\r\n", "\r"])
@pytest.mark.parametrize(
    ("written", "value"),
    [
        ("KEY = a b  # why", "a b"),
        ("export KEY='a # b'", "a # b"),
        ("KEY=it's", "it's"),
        ('KEY=say "hi"', 'say "hi"'),
        ("KEY=$2b$12$abc", "$2b$12$abc"),
        ("KEY='$SET_BEFORE'", "$SET_BEFORE"),
        ("KEY=${FIRST}-${SET_BEFORE}", "1-1"),
        ('KEY="-----BEGIN-----\nMIIB\nQQ==\nABC=\n-----END-----"', None),
        (r'KEY="a\nB=c"', "a\nB=c"),
        ("KEY=a\nexport KEY\nSET_BEFORE", "a"),
        ("app.log-level=1\n2FA=1\nKEY=", ""),
    ],
)
def test_line_gives_its_value(load, written, value, line_end):
    found = load(f"\ufeffFIRST=1\n{written}\nLAST=2\n".replace("\n", line_end))
    assert found["KEY"] == (written[5:-1] if value is None else value)
    assert (found["FIRST"], found["LAST"]) == ("1", "2")


@pytest.mark.parametrize(
    ("written", "advice"),
    [
        ('$env:KEY = "secret"', "Write NAME=value"),
        ("${env:KEY}='secret'", "Write NAME=value"),
        ('$KEY = "secret"', "Write NAME=value"),
        ("set KEY=secret", "Write NAME=value"),
        ('set "KEY=secret"', "Write NAME=value"),
        ("setx KEY secret", "Write NAME=value"),
        ("set -x KEY secret", "Write NAME=value"),
        ("ENV KEY=secret", "Write NAME=value"),
        ("- KEY=secret", "Write NAME=value"),
        ('"KEY"="secret"', "Write NAME=value"),
        ("KEY:secret==", "Write NAME=value"),
        ("KEY+=secret", "Write NAME=value"),
        (";KEY=secret", "start it with #"),
        ("[secret]", "start it with #"),
        ("secret", "Write NAME=value"),
        ("KEY\u200b=secret", "Write NAME=value"),
        ('KEY="secret', "quote is not closed"),
        ('KEY="secret\nOTHER="secret"', "quote is not closed"),
        ("KEY='secret\nOTHER=secret\n# the users'", "quote is not closed"),
        ('KEY="secret\nOTHER=secret"', "quote is not closed"),
        ('KEY=secret"', "closes a quote"),
        ("KEY=secret\u201d", "quotes are curly"),
        ("KEY=\u201esecret\u201c", "quotes are curly"),
        ("KEY=$(cat secret)", "does not run commands"),
        ('KEY="$(cat secret)"', "does not run commands"),
        ("KEY=`cat secret`", "does not run commands"),
        ("KEY=$FIRST", "${NAME}"),
        ('KEY="$SET_BEFORE/secret"', "${NAME}"),
        ("KEY=%FIRST%", "${NAME}"),
        ("KEY=secret\u200b", "invisible"),
        ("KEY=s\xe9cret".encode("latin-1"), "Save it as UTF-8"),
        ("KEY=secret".encode("utf-16-le"), "Save it as UTF-8"),  # As PowerShell's >> appends it.
    ],
)
def test_line_that_would_be_misread_is_named_and_not_shown(load, written, advice):
    line = written if isinstance(written, bytes) else written.encode()
    with pytest.raises(UsageProblem, match="line 4 of") as refused:
        load(b"FIRST=1\r\n# note\r\n\r\n" + line + b"\r\n")
    assert advice in str(refused.value) and "cret" not in str(refused.value)
    assert os.environ == {"SET_BEFORE": "1"}
