"""What each operator means: its signatures, checks and outputs. Internal."""
