"""What people see and steer: the directory, approvals and dead letters."""
