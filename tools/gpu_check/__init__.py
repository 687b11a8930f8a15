"""The GPU check, which tests and times a built wheel on a GPU. See docs/gpu-check.md.

It runs from a zip file before anything is installed, so it uses only the standard library.
The exceptions are `plugin` and `probe`, which run in child processes.
"""
