"""The ctypes binding to the native library."""
