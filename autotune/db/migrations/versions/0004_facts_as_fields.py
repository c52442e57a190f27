"""Columns for facts that were kept in text, and a mark on the results of older formats."""

import json
from typing import Any

import sqlalchemy as sa
from alembic import op

from autotune.db.upgrade import upgraded

revision = "0004"
down_revision = "0003"

_ADDED: dict[str, dict[str, Any]] = {
    "trials": {"cause": sa.Text, "migrated": sa.Boolean},
    "finalists": {"cause": sa.Text},
    "winners": {"variant_file": sa.Text, "evidence": sa.Text, "migrated": sa.Boolean},
    "ranges": {"variant_file": sa.Text, "evidence": sa.Text, "migrated": sa.Boolean},
}


def upgrade() -> None:
    execute = op.get_bind().exec_driver_sql
    for table, columns in _ADDED.items():
        for name, kind in columns.items():
            op.add_column(table, sa.Column(name, kind))
        with_series = "JOIN series ON series.id = series_id" if "cause" in columns else ""
        changed = [*columns, "ran"]
        rows = execute(f"SELECT {table}.rowid AS number, * FROM {table} {with_series}").mappings()
        values = [(*map(upgraded(table, dict(row)).get, changed), row["number"]) for row in rows]
        if values:
            execute(f"UPDATE {table} SET {', '.join(f'{name} = ?' for name in changed)} WHERE rowid = ?", values)
    for number, table, text in execute("SELECT rowid, table_name, row FROM superseded").all():
        row = {name: value for name, value in upgraded(table, json.loads(text)).items() if value is not None}
        text = json.dumps(row, sort_keys=True, separators=(",", ":"))
        execute("UPDATE superseded SET row = ? WHERE rowid = ?", (text, number))
