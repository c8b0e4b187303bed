from console.vendoring import VENDOR, wanted_files


def test_vendored_libraries_are_the_pinned_releases_with_their_licences():
    found = {path: path.read_bytes() for path in VENDOR.rglob("*") if path.is_file()}
    wanted = wanted_files()
    differing = [path for path in found | wanted if found.get(path) != wanted.get(path)]
    assert differing == [], "Run: nox -s vendor"
