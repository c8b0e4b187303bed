"""Seeded damage to a stored value, as a faulty producer or disk might do it."""

import json

ODD_VALUES = [None, True, 0, -1, 2**70, 1e308, float("nan"), "", "\x00", "\ud800", "call", [], {}]
ODD_VALUES += [[[]], [None], {"kind": []}, {"kind": "text"}, {"self": 1}, {"type": {}}, "../x"]


def places_in(value):
    for key in list(value) if isinstance(value, dict) else range(len(value)):
        yield value, key
        if isinstance(value[key], dict | list):
            yield from places_in(value[key])


def damaged(message, rng):
    message = json.loads(json.dumps(message))
    for parent, key in rng.sample(list(places_in(message)), rng.randint(1, 2)):
        if isinstance(parent, dict) and rng.random() < 0.3:
            del parent[key]
        else:
            parent[key] = rng.choice(ODD_VALUES)
    data = json.dumps(message).encode()
    at = rng.randrange(len(data))
    flipped = data[:at] + rng.randbytes(1) + data[at + 1 :]
    return rng.choices([data, data[:at], flipped, b"[" * 5000], [30, 2, 4, 1])[0]
