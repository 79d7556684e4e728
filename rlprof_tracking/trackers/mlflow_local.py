"""Readies a database that MLflow is to open in this process, with no server between."""

from __future__ import annotations

import sqlite3
import tempfile
from contextlib import closing
from pathlib import Path
from typing import Any

from rlprof_tracking.trackers.mlflow_address import local_path

_DATABASES = ("sqlite", "postgresql", "mysql", "mssql")
_HAS_TABLES = "SELECT 1 FROM sqlite_master LIMIT 1"


def ready_database(uri: str) -> None:
    """Raises `OSError` after one try if `uri` names a database that cannot be opened.

    MLflow would try it for 100 s, and meanwhile hold a lock that the script's own calls to any store need.
    """
    if not uri.startswith(tuple(f"{name}{mark}" for name in _DATABASES for mark in ":+")):
        return
    from mlflow.store.db.utils import create_sqlalchemy_engine
    from sqlalchemy.exc import SQLAlchemyError

    path = local_path(uri)
    engine = create_sqlalchemy_engine(uri)
    try:
        if path is not None:
            path.parent.mkdir(parents=True, exist_ok=True)
        with engine.connect() as connection:
            if path is not None:
                _fill_if_empty(connection.connection.driver_connection)
    except (SQLAlchemyError, sqlite3.Error) as error:
        reason = getattr(error, "orig", error)
        raise OSError(f"cannot open the database {path.name if path else uri}: {reason}") from None
    finally:
        engine.dispose()


def _fill_if_empty(database: Any) -> None:
    """MLflow sets up a new database in many steps, which two jobs would get mixed up and a kill would leave half done.

    So we have it set up a private one, and copy that in one transaction.
    """
    database.isolation_level = None
    if database.execute(_HAS_TABLES).fetchall():
        return
    database.execute("PRAGMA user_version = 0")  # changes nothing, but fails before the slow part if we cannot write
    statements = _new_database()
    database.execute("BEGIN EXCLUSIVE")
    if not database.execute(_HAS_TABLES).fetchall():
        for statement in statements:
            database.execute(statement)
    database.execute("COMMIT")


def _new_database() -> list[str]:
    """As SQL statements."""
    from mlflow import MlflowClient

    with tempfile.TemporaryDirectory(ignore_cleanup_errors=True) as folder:
        path = Path(folder, "mlflow.db")
        MlflowClient(f"sqlite:///{path.as_posix()}")._tracking_client.store.engine.dispose()
        with closing(sqlite3.connect(path)) as database:
            return [line for line in database.iterdump() if line not in ("BEGIN TRANSACTION;", "COMMIT;")]
