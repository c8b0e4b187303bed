"""What very many runs, conversations and streams cost."""
