"""Binds the library's file engine, checksums and locked memory."""
