"""The writing of records, in batches that go to each partition's leader."""
