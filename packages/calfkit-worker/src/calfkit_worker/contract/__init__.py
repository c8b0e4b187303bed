"""What a node and the code that runs it know of each other."""
