"""Runs one seed, such as `17`, or a range, such as `0-9999`."""

import argparse
import gc
import sys
import time
from collections import Counter

from simulation.chats import ChatWorld
from simulation.world import simulate


def seeds(text):
    first, _, last = text.partition("-")
    if not (chosen := range(int(first), int(last or first) + 1)):
        raise ValueError(text)
    return chosen


def main():
    parser = argparse.ArgumentParser("python -m simulation", description=__doc__)
    parser.add_argument("seeds", type=seeds)
    parser.add_argument("--trace", action="store_true", help="print everything that happens")
    parser.add_argument("--chats", action="store_true", help="simulate conversations")
    options = parser.parse_args()
    gc.freeze()  # The imports are most of the heap, and need not be searched after each seed.
    seen, failed, started = Counter(), 0, time.process_time()
    for seed in options.seeds:
        report = simulate(seed, ChatWorld if options.chats else None)
        seen += report.seen
        if options.trace:
            print(*report.trace, sep="\n")
        if report.problems:
            failed += 1
            print(report, flush=True)
    print(*(f"{count:9} {name}" for name, count in sorted(seen.items())), sep="\n")
    seconds = time.process_time() - started
    print(f"{len(options.seeds)} seeds, {failed} failed, {seconds:.0f} s of CPU", file=sys.stderr)
    return bool(failed)


sys.exit(main())
