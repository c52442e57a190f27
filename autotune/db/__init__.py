"""The SQLite store: its schema, migrations and queries."""
