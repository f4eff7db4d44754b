"""The library's entry points and the command line."""
