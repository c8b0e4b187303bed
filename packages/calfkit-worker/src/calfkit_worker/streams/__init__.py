"""A run that a record starts: how the record is read, kept and answered."""
