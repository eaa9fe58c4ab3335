"""These modules import no torch, so that a search among the CPU's slots does not."""
