"""How soon a program, and an edit to it, is ready."""
