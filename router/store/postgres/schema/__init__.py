"""The tables and functions of a PostgreSQL store, all in the schema `tierroute`, as the migrations that make them."""

from collections.abc import Sequence

from tierroute.router.store.postgres.schema import format_1, format_2, format_3, format_3_earmarks

# A store's format is the number of these that it has had. One that is released never changes: add the next.
MIGRATIONS: Sequence[str] = [format_1.MIGRATION, format_2.MIGRATION, format_3.MIGRATION + format_3_earmarks.MIGRATION]
