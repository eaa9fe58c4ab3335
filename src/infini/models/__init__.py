"""One decoder for every architecture, made of public operator calls. It needs no torch."""
