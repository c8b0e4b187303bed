"""What a command shows: results, steps and errors."""
