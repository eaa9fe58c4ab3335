"""The slots that linked libraries may fill."""

SLOTS = range(16, 32)
