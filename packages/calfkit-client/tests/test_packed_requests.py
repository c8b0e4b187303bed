"""The quicker codec writes and reads exactly what aiokafka's own does."""

from io import BytesIO
from struct import error as struct_error

import pytest
from aiokafka.protocol import fetch, produce
from hypothesis import given, settings
from hypothesis import strategies as st

from calfkit_client.broker.kafka.direct import packed

NEWEST = {0: (0, 12), 1: (0, 17)}
OLDER = {0: (0, 5), 1: (0, 6)}

quickly = settings(max_examples=25, derandomize=True, deadline=None, database=None)
shorts, ints, longs = (st.integers(-(2**bits), 2**bits - 1) for bits in (15, 31, 63))
names = st.text(max_size=8)
versions = st.sampled_from([NEWEST, OLDER])


def topics(*fields):
    return st.lists(st.tuples(names, st.lists(st.tuples(*fields), max_size=3)), max_size=3)


def sent(request, known):
    built = request.prepare(known)
    return built.API_KEY, built.API_VERSION, built.encode()


def read_as_answer_to(request, data):
    return request.prepare(NEWEST).RESPONSE_TYPE.decode(BytesIO(data))


@quickly
@given(versions, shorts, ints, topics(ints, st.binary()))
def test_write_is_encoded_alike(known, acks, timeout, batches):
    ours = packed.ProduceRequest(acks, timeout, batches)
    theirs = produce.ProduceRequest(None, acks, timeout, batches)
    assert sent(ours, known) == sent(theirs, known)


@quickly
@given(versions, st.tuples(ints, ints, ints, st.booleans(), topics(ints, longs, ints), names))
def test_fetch_is_encoded_alike(known, fields):
    ours, theirs = packed.FetchRequest(*fields), fetch.FetchRequest(*fields)
    assert sent(ours, known) == sent(theirs, known)


@quickly
@given(topics(ints, shorts, longs, longs, longs), ints)
def test_answer_to_a_write_is_decoded_alike(answers, throttle):
    answer = produce.ProduceResponse_v7(answers, throttle)
    assert read_as_answer_to(packed.ProduceRequest(1, 1, []), answer.encode()) == answer


aborted = st.none() | st.lists(st.tuples(longs, longs), max_size=2)


@quickly
@given(topics(ints, shorts, longs, longs, longs, aborted, ints, st.none() | st.binary()), shorts)
def test_answer_to_a_fetch_is_decoded_alike(answers, code):
    answer = fetch.FetchResponse_v11(1, code, 2, answers)
    assert read_as_answer_to(packed.FetchRequest(1, 1, 1, 0, []), answer.encode()) == answer


def test_answer_that_is_cut_short_is_refused():
    whole = fetch.FetchResponse_v11(0, 0, 0, [("t", [(0, 0, 1, 1, 0, None, -1, b"ab")])]).encode()
    for size in range(len(whole)):
        with pytest.raises((ValueError, struct_error)):
            read_as_answer_to(packed.FetchRequest(1, 1, 1, 0, []), whole[:size])
