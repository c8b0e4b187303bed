"""Carries a typed output to its reader as it was validated.

JSON does not say which class of a union it was, and validating it a second time can change it. So
a snapshot of the value travels beside its JSON. A reader rebuilds from it whatever its own type
declares in the same way, and validates the rest. It makes only classes that its own type leads to.
"""
