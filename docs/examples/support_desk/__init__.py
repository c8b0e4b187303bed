"""A shop's support desk. `docs/support-desk.md` says how to run it."""
