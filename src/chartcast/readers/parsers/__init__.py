"""Step 3 of reading: parse the distinct values of each column, with one module per kind of content."""
