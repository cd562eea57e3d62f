"""Step 2 of reading: load the required columns of a source, with each distinct value stored once."""
