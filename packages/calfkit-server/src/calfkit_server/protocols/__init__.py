"""Other people's protocols, each a thin adapter on `Access`."""
