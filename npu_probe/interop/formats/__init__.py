"""One module for each foreign format, found by being here.

A module has `TITLE`, a `PATTERN` that its files' absolute paths match, and `open_dump(folder, matches) -> Run`.
"""
