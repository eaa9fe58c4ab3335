"""Subcommands. Each has a docstring for its help, `configure(parser)` and `run(options)`.

All are imported at every start, so they import what is slow inside `run`.
"""
