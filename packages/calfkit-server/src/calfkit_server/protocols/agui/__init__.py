"""AG-UI, which chat interfaces speak."""
