"""What open requests hold, counted so that no one login can take it all."""

from collections import Counter
from contextlib import ExitStack

from calfkit_server import limits
from calfkit_server.errors import Refusal


class _Allowance:
    def __init__(self, code: str, what: str) -> None:
        self._code = code
        self._what = what
        self._total = 0
        self._by_caller: Counter[str] = Counter()

    def take(self, caller: str, amount: int, each: int, in_all: int) -> None:
        for whose, held, most in (
            ("This login", self._by_caller[caller], each),
            ("The server", self._total, in_all),
        ):
            if held + amount > most:
                message = f"{whose} is at its limit of {most:,} {self._what}. Try again later."
                raise Refusal(429, self._code, message, {"Retry-After": "5"})
        self._total += amount
        self._by_caller[caller] += amount

    def give_back(self, caller: str, amount: int) -> None:
        self._total -= amount
        self._by_caller[caller] -= amount
        if not self._by_caller[caller]:
            del self._by_caller[caller]


class Allowances:
    """Those of one server."""

    def __init__(self) -> None:
        self.streams = _Allowance("too_many_streams", "open streams")
        self.bytes = _Allowance("too_much_at_once", "bytes in open requests")


class Holdings(ExitStack):
    """What one request has taken. It is given back however the request ends."""

    def __init__(self, allowances: Allowances, caller: str) -> None:
        super().__init__()
        self._allowances = allowances
        self._caller = caller
        self._has_stream = False
        self._bytes = 0
        self.callback(lambda: allowances.bytes.give_back(caller, self._bytes))

    def take_bytes(self, count: int) -> None:
        most = limits.MAX_HELD_BYTES_PER_CALLER, limits.MAX_HELD_BYTES
        self._allowances.bytes.take(self._caller, count, *most)
        self._bytes += count

    def take_stream(self) -> None:
        if not self._has_stream:
            most = limits.MAX_STREAMS_PER_CALLER, limits.MAX_OPEN_STREAMS
            self._allowances.streams.take(self._caller, 1, *most)
            self._has_stream = True
            self.callback(self._allowances.streams.give_back, self._caller, 1)
