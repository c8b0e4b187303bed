"""This code beside an earlier release, each in processes of its own."""
