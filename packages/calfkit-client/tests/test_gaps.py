from types import SimpleNamespace

import pytest

from calfkit_client.broker.kafka.tansu import gaps


@pytest.fixture
def clock(monkeypatch):
    clock = SimpleNamespace(now=100.0, monotonic=lambda: clock.now)
    monkeypatch.setattr(gaps, "time", clock)
    return clock


@pytest.fixture
def safe(clock):
    partition = gaps.Gaps()

    def offsets_passed(position, offsets, end):
        records = [SimpleNamespace(offset=offset) for offset in offsets]
        return [record.offset for record in partition.safe_prefix(position, records, end)]

    return offsets_passed


def test_records_behind_a_gap_wait_until_it_fills(safe):
    assert safe(0, [0, 1, 3], end=4) == [0, 1]
    assert safe(2, [3], end=4) == []
    assert safe(2, [2, 3], end=4) == [2, 3]


def test_compacted_log_is_waited_for_once_and_a_newer_gap_afresh(safe, clock):
    assert safe(0, [2, 5], end=10) == []
    clock.now += 5
    assert safe(0, [2, 5], end=10) == [2, 5]
    assert safe(6, [9, 11], end=12) == [9]
    clock.now += 5
    assert safe(10, [11], end=12) == [11]
