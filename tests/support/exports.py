"""Small studies, and Records as plain values."""

import csv
from datetime import datetime, timedelta

import polars as pl

from chartcast.core.study import Study
from chartcast.core.time import ALWAYS
from chartcast.readers import read_records

LABS = {"patient": "id", "time": "at", "code": "test", "value": "value"}
DEATH = {
    "predict_at": "2020-01-01",
    "horizons": "1y",
    "follow_up": "2022-01-01",
    "outcomes": {"death": {"table": "deaths", "time": "time"}},
}
DAY_END = timedelta(days=1, microseconds=-1)


def make_reader_study(tables, task=None, **keys):
    """Without `task`, the study gets a task that reads nothing from `tables`."""
    if task is None:
        tables = tables | {"labels": {"patient": "id", "path": pl.DataFrame(schema={"id": pl.String, "y": pl.String})}}
        task = {"predict_at": "0d", "outcomes": {"y": {"table": "labels", "event": "y"}}}
    return Study.from_dict({"tables": tables, "task": task, **keys})


def make_text_frame(header, *rows):
    return pl.DataFrame(list(rows), schema=dict.fromkeys(header.split(), pl.String), orient="row")


def read_labs(*rows, header="id at test value", study=None, **keys):
    return read_records(
        make_reader_study({"labs": LABS | {"path": make_text_frame(header, *rows)} | keys}, **(study or {}))
    )


def read_values(*values, **keys):
    return read_labs(*[(f"p{index:03}", "2020-01-01", "x", value) for index, value in enumerate(values)], **keys)


def to_datetime(microseconds):
    if microseconds is None or microseconds == ALWAYS:
        return microseconds and "always"
    return datetime(1970, 1, 1) + timedelta(microseconds=microseconds)


def list_events(records, *columns):
    """Sorted tuples of the columns, or single values of one. Patients are ids, and times are datetimes."""
    ids, rows = records.patients["id"], []
    for event in records.events.collect().iter_rows(named=True):
        event |= {
            "patient": ids[event["patient"]],
            "time": to_datetime(event["time"]),
            "known_at": to_datetime(event["known_at"]),
        }
        rows.append(event)
    rows.sort(key=lambda event: [str(value) for value in event.values()])
    selected = [tuple(event[name] for name in columns or event) for event in rows]
    return [row[0] for row in selected] if len(columns) == 1 else selected


def get_role_values(records, table, role_column):
    rows = records.tables[table]
    return dict(zip(records.patients["id"].gather(rows["patient"]), rows[role_column.key], strict=True))


def get_row_counts(records, table):
    counts = next(counts for counts in records.row_counts if counts.table == table)
    assert counts.read == counts.used + sum(counts.rejected.values())
    return counts


def write_csv(path, header, rows, encoding="utf-8", **dialect):
    path.parent.mkdir(parents=True, exist_ok=True)
    with path.open("w", encoding=encoding, newline="") as file:
        csv.writer(file, **{"lineterminator": "\n"} | dialect).writerows([header, *rows])
    return path
