from contextlib import closing

import pytest

from calfkit_core.scratch import at_once, open_scratch, write_out


@pytest.mark.parametrize("unwritten", [0, 20, 40, 60])
def test_cutting_a_cache_back_loses_no_row(unwritten):
    insert = "INSERT INTO rows VALUES (zeroblob(3000))"
    with closing(open_scratch(1024)) as scratch:
        scratch.execute("CREATE TABLE rows (value)")
        for count in 500, unwritten:  # The first lot outgrows the cache, so that there is a file.
            with at_once(scratch):
                scratch.executemany(insert, [()] * count)
        write_out(scratch)
        scratch.execute("DELETE FROM rows WHERE rowid = -1")
        assert scratch.execute("PRAGMA integrity_check").fetchall() == [("ok",)]
        assert scratch.execute("SELECT count(*) FROM rows").fetchone() == (500 + unwritten,)
