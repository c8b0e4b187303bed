"""A seeded simulation of the real client and worker. `docs/simulation.md` describes it."""
