"""What each operator means: its signatures, checks, outputs and sample calls. Internal."""
