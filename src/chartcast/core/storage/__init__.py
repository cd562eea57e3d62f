"""Files on disk: atomic writes, temporary directories and the spill store."""
