"""The mesh as an operator sees it: its nodes, their lag, and who calls whom."""
