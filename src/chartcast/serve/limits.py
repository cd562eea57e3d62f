"""Resource limits of a request. Each is far above one patient's needs; `chartcast predict` scores whole cohorts."""

MAX_BODY_BYTES = 32 << 20
BODY_TIMEOUT_SECONDS = 60
MAX_TABLE_CELLS = 5_000_000
"""Rows times distinct columns, in a table that is sent as JSON rows."""
MAX_SCORED_ROWS = 20_000
"""Patients times their prediction times."""
MAX_EXPLAINED_ROWS = 200
MAX_PAGE_ROWS = 100
"""The page scores only this many of a patient's latest prediction times."""
MAX_PAGE_EVENTS = 1_000_000
"""Prediction times times events. The response repeats the record for each time, so a long record gets fewer times."""
MAX_REASONS = 100
MAX_CONCURRENT_REQUESTS = 64
"""POST requests that are being received, queued or scored."""
