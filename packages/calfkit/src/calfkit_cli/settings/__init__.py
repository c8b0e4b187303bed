"""What a command is told: its flags, `.env`, its targets and its broker."""
