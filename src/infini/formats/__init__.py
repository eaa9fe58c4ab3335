"""Weight formats: how files store them, and how they lie in memory once packed."""
