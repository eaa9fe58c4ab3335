"""The `infini` command."""
