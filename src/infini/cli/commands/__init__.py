"""The subcommands. Each module has a help docstring, `configure(parser)` and `run(options)`.

Every start of `infini` imports all of these modules, so they keep slow imports inside `run`.
"""
