"""The server's callers: a browser, an operator, and clients in Python and on Node.js."""
