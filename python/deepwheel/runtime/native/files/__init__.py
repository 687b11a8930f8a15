"""The binding of the file engine and of locked memory."""
