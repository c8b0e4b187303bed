import platform
import runpy
import zipfile
from pathlib import Path

import pytest
from hatchling.builders.wheel import WheelBuilder

PACKAGE = Path(__file__).parents[1]


def build(folder):
    [wheel] = WheelBuilder(str(PACKAGE)).build(directory=str(folder), versions=["standard"])
    return Path(wheel)


def test_named_binary_is_bundled_as_an_executable_in_a_platform_wheel(tmp_path, monkeypatch):
    binary = tmp_path / "nisshi"
    binary.write_bytes(b"a broker")
    binary.chmod(0o755)
    monkeypatch.setenv("CALF_TANSU_BIN", str(binary))
    built = build(tmp_path)
    assert not built.name.endswith("-any.whl")
    with zipfile.ZipFile(built) as wheel:
        assert wheel.read("calfkit_mesh/bin/tansu") == b"a broker"
        assert wheel.getinfo("calfkit_mesh/bin/tansu").external_attr >> 16 & 0o111
        assert any(name.endswith("/NOTICE") for name in wheel.namelist())


def test_named_binary_that_is_missing_stops_the_build(tmp_path, monkeypatch):
    monkeypatch.setenv("CALF_TANSU_BIN", str(tmp_path / "typo"))
    with pytest.raises(RuntimeError, match="CALF_TANSU_BIN"):
        build(tmp_path)


def test_prebuilt_with_another_hash_is_refused_and_not_cached(tmp_path, home, monkeypatch):
    hook = runpy.run_path(str(PACKAGE / "hatch_build.py"))
    tag, _ = hook["WHEELS"][platform.system(), platform.machine()]
    with zipfile.ZipFile(tmp_path / f"calfkit_mesh-0.1.2-py3-none-{tag}.whl", "w") as wheel:
        info = "calfkit_mesh-0.1.2.dist-info"
        wheel.writestr(
            f"{info}/METADATA", "Metadata-Version: 2.1\nName: calfkit-mesh\nVersion: 0.1.2"
        )
        wheel.writestr(f"{info}/WHEEL", "Wheel-Version: 1.0")
        wheel.writestr("calfkit_mesh/bin/tansu", "something else")
    monkeypatch.delenv("CALF_TANSU_BIN", raising=False)
    monkeypatch.setenv("PIP_NO_INDEX", "1")
    monkeypatch.setenv("PIP_FIND_LINKS", str(tmp_path))
    with pytest.raises(RuntimeError, match="has the SHA-256"):
        build(tmp_path / "dist")
    assert not list((home / ".cache/calfkit").iterdir())
