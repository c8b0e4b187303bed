"""What every route passes through, whatever its protocol."""
