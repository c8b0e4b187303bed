import pytest

pytestmark = pytest.mark.xdist_group("cli")


def setting_from(shell, content, **options):
    """`ck dev stop` names its address and contacts nothing, so a misread reaches no broker."""
    (shell.folder / ".env").write_bytes(content)
    return shell.run("dev", "stop", **{"env": {"CALFKIT_MESH_URL": None}} | options)


@pytest.mark.parametrize(
    "saved",
    [
        "\ufeffCALFKIT_MESH_URL={}\r\nOTHER=é\r\n",
        "# note\rexport CALFKIT_MESH_URL = ' Kafka://{} '  # the broker\r\r",
        '\n\t CALFKIT_MESH_URL="{}"\t',
    ],
)
def test_env_file_reads_the_same_however_it_was_saved(shell, saved):
    done = setting_from(shell, saved.format(shell.address).encode())
    assert done.stdout.endswith(f" on {shell.address}.\n")


def test_env_file_is_read_in_an_ascii_locale(shell):
    ascii_only = {"LC_ALL": "C", "PYTHONCOERCECLOCALE": "0", "PYTHONUTF8": "0"}
    content = f"CITY=Zürich\nCALFKIT_MESH_URL={shell.address}".encode()
    done = setting_from(shell, content, env=ascii_only | {"CALFKIT_MESH_URL": None})
    assert shell.address in done.stdout


def test_environment_wins_over_the_env_file(shell):
    assert shell.address in setting_from(shell, b"CALFKIT_MESH_URL=elsewhere", env={}).stdout


@pytest.mark.parametrize(
    ("content", "cause"),
    [
        ("KEY=secret".encode("utf-16"), "Save it as UTF-8"),
        ("KEY=secret".encode("utf-16-le"), "Save it as UTF-8"),
        (b"A=1\r\n\r\nKEY: secret\r\n", "line 3 of .env"),
        (b'A=1\n$env:KEY = "secret"', "line 2 of .env. Write NAME=value"),
        (b"KEY:secret", "line 1 of .env. Write NAME=value"),
        ("A=1\n\ufeffKEY=secret".encode(), "line 2 of .env"),
        ("KEY=\u201csecret\u201d".encode(), "quotes are curly"),
    ],
)
def test_env_file_that_cannot_be_read_is_refused_without_showing_it(shell, content, cause):
    [line] = setting_from(shell, content, status=2).stderr.splitlines()
    assert cause in line and "secret" not in line
