"""Step 4 of reading: turn parsed rows into patients, visits and events, one shard at a time."""
