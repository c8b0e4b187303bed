import runpy

import pytest

from calfkit.events import PermissionRequest
from calfkit_cli.output.problems import describe_user_error
from calfkit_cli.output.steps import request_text
from calfkit_cli.output.terminal import show_table
from calfkit_client.control.approvals import PendingApproval


@pytest.mark.parametrize(
    ("payee", "shown"),
    [
        ("Zoë  Ørn", "Zoë  Ørn"),
        ("ada\u200b", r"ada\u200b"),
        ("ada\xa0b\u2028", r"ada\xa0b\u2028"),
        ("ada\U000e0041", r"ada\U000e0041"),
    ],
)
def test_an_approver_sees_every_character_of_the_arguments(capsys, payee, shown):
    request = PermissionRequest("1", "pay", detail={"args": {"to": payee}})
    show_table([{"call": request_text(PendingApproval("1", "run", "desk", request))}], empty="")
    assert capsys.readouterr().out == f'CALL\npay(to="{shown}")\n'


def test_an_error_names_its_line_in_a_project_that_is_named_after_calfkit(tmp_path):
    (folder := tmp_path / "calfkit_demo").mkdir()
    (app := folder / "app.py").write_text("\n1 / 0\n")
    with pytest.raises(ZeroDivisionError) as raised:
        runpy.run_path(str(app))
    assert describe_user_error(raised.value).startswith(f"{app}, line 2: ZeroDivisionError")
