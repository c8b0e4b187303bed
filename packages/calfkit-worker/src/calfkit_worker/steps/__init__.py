"""Drafts a frame's next entry, by running its node's body, seams and policy."""
