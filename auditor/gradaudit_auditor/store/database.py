"""Connections to SQLite and PostgreSQL, and their failures in the user's words."""

import contextlib
import os
import re
import sqlite3
import zlib
from collections.abc import Iterator
from pathlib import Path
from typing import Any

from google.protobuf.message import DecodeError
from sqlalchemy import Connection, Engine, create_engine, event, inspect, make_url, text
from sqlalchemy.exc import ArgumentError, DBAPIError, SQLAlchemyError
from sqlalchemy.pool import NullPool, QueuePool

from gradaudit_auditor.errors import AuditorError, BadRequestError
from gradaudit_auditor.store import schema
from gradaudit_auditor.store.refusals import refuses_content
from gradaudit_auditor.store.sqlite_reader import BUSY_SECONDS, open_to_read, uri

# WAL needs memory that every reader shares, which only these filesystems are known to give.
_LOCAL_FILESYSTEMS = {"btrfs", "ext2", "ext3", "ext4", "f2fs", "overlay", "tmpfs", "xfs", "zfs"}
_POSTGRES_DEFAULTS = {
    "connect_timeout": "5",
    "keepalives_idle": "10",
    "tcp_user_timeout": "30000",
    "application_name": "gradaudit",
    "client_encoding": "utf8",
}
# Those above protect the client. Without these, the server keeps the locks of a client that has
# vanished until its own keepalive notices, after two hours. The URL's `options` outrank them.
_POSTGRES_SESSION = """
SELECT set_config(name, wanted, false)
FROM pg_settings JOIN (VALUES
    ('idle_in_transaction_session_timeout', '20s'),
    ('lock_timeout', '25s'),
    ('tcp_keepalives_idle', '10'),
    ('tcp_keepalives_interval', '5'),
    ('tcp_keepalives_count', '3'),
    ('tcp_user_timeout', '30s')
) AS ours (name, wanted) USING (name)
WHERE source <> 'client'
"""


class Database:
    """A SQLite path or a `postgresql://` URL. Only with `writing` is anything ever created."""

    def __init__(self, target: str, *, writing: bool) -> None:
        self._writing = writing
        self.path: Path | None = None
        scheme, separator, rest = target.partition("://")
        if not separator or scheme == "sqlite":
            self.path = Path(rest.removeprefix("/") if separator else target)
            self.name = str(self.path)
            self.engine = self._open_sqlite(self.path)
        elif scheme.partition("+")[0] in ("postgresql", "postgres"):
            self.engine = self._open_postgres(target)
        else:
            raise AuditorError(f"a database is a file or a postgresql:// URL, not {scheme}://")

    @contextlib.contextmanager
    def transaction(self) -> Iterator[Connection]:
        """Commit on leaving. A reader sees one state of the database throughout.

        Raises `BadRequestError` for a value that the database refuses.
        """
        try:
            with self.engine.begin() as connection:
                yield connection
        except (
            SQLAlchemyError,
            sqlite3.Error,
            OSError,
            OverflowError,
            UnicodeEncodeError,
        ) as error:
            kind = BadRequestError if refuses_content(error) else AuditorError
            raise kind(self._explain(error)) from None
        except (DecodeError, ValueError, TypeError, KeyError) as error:
            raise AuditorError(
                f"the database {self.name} is damaged: a record cannot be read ({error})"
            ) from error

    def revision(self, connection: Connection) -> str | None:
        """The schema's revision, or None in a database that has none."""
        if not inspect(connection).has_table(schema.VERSION_TABLE):
            return None
        found = connection.scalar(text(f"SELECT version_num FROM {schema.VERSION_TABLE}"))
        if found is not None and found > schema.REVISION:
            raise AuditorError(
                f"the database {self.name} was written by a newer gradaudit: upgrade this one"
            )
        return None if found is None else str(found)

    def migrate(self) -> bool:
        """Bring the schema up to date. Returns whether the database was empty."""
        with self.transaction() as connection:
            if self.path is None:
                lock = zlib.crc32(schema.VERSION_TABLE.encode())
                connection.execute(text(f"SELECT pg_advisory_xact_lock({lock})"))
            found = self.revision(connection)
            if found == schema.REVISION:
                return False
            if found is None and self.path and inspect(connection).get_table_names():
                raise AuditorError(f"{self.name} is another program's database")
            from alembic import command, config

            settings = config.Config(attributes={"connection": connection})
            settings.set_main_option("script_location", "gradaudit_auditor.store:migrations")
            command.upgrade(settings, "head")
            return found is None

    def close(self) -> None:
        self.engine.dispose()
        if self._writing and self.path is not None:
            # Leave one plain file that any machine can read, unless somebody is still using it.
            with (
                contextlib.suppress(sqlite3.Error),
                contextlib.closing(
                    sqlite3.connect(uri(self.path, "mode=rw"), 0.2, uri=True)
                ) as last,
            ):
                last.execute("PRAGMA journal_mode=DELETE")

    def _open_sqlite(self, path: Path) -> Engine:
        def connect() -> sqlite3.Connection:
            if not self._writing:
                return open_to_read(path)
            path.parent.mkdir(0o700, parents=True, exist_ok=True)
            # SQLite would follow the umask. It gives its logs the mode of this file.
            with contextlib.suppress(FileExistsError):
                path.touch(0o600, exist_ok=False)
            connection = sqlite3.connect(
                uri(path, "mode=rwc"),
                BUSY_SECONDS,
                uri=True,
                isolation_level=None,
                check_same_thread=False,
            )
            try:
                _choose_journal(connection, path)
                connection.execute("PRAGMA synchronous=FULL")
            except sqlite3.Error:
                connection.close()
                raise
            return connection

        engine = create_engine(
            "sqlite://", creator=connect, poolclass=QueuePool if self._writing else NullPool
        )
        begin = "BEGIN IMMEDIATE" if self._writing else "BEGIN"
        event.listen(engine, "begin", lambda connection: connection.exec_driver_sql(begin))
        return engine

    def _open_postgres(self, target: str) -> Engine:
        try:
            url = make_url(target)
        except (ArgumentError, ValueError):
            raise AuditorError(
                "the database URL is malformed: write postgresql://USER@HOST:PORT/NAME"
            ) from None
        # A password with an unescaped @ spills into the host.
        if "@" in (url.host or "") or "@" in (url.database or ""):
            raise AuditorError("the database URL is malformed: write @ in a password as %40")
        port = f":{url.port}" if url.port else ""
        self.name = f"postgresql://{url.host or ''}{port}/{url.database or ''}"
        url = url.set(drivername="postgresql+psycopg", query={**_POSTGRES_DEFAULTS, **url.query})
        reading = {
            "isolation_level": "REPEATABLE READ",
            "execution_options": {"postgresql_readonly": True},
        }
        try:
            engine = create_engine(url, pool_pre_ping=True, **({} if self._writing else reading))
        except ImportError:
            raise AuditorError(
                "PostgreSQL needs the server extra: pip install 'gradaudit[server]'"
            ) from None
        event.listen(engine, "connect", _limit_session)
        return engine

    def _explain(self, error: Exception) -> str:
        cause = error.orig if isinstance(error, DBAPIError) else error
        reason = (str(cause).strip().splitlines() or [type(cause).__name__])[0]
        if self.path is not None:
            if os.path.isdir(self.path):
                return f"the database {self.name} is a directory"
            if not self._writing and not os.path.exists(self.path):
                return f"there is no database at {self.name}"
            if re.search("malformed|not a database|no such (table|column)", reason):
                return f"the database {self.name} is damaged: {reason}"
        return (
            f"cannot {'write to' if self._writing else 'read'} the database {self.name}: {reason}"
        )


def _limit_session(connection: Any, _record: object) -> None:
    connection.execute(_POSTGRES_SESSION)
    connection.commit()


def _choose_journal(connection: sqlite3.Connection, path: Path) -> None:
    try:
        names = [name for (name,) in connection.execute("SELECT name FROM sqlite_master")]
        if not names or schema.VERSION_TABLE in names:
            connection.execute(f"PRAGMA journal_mode={'WAL' if on_local_disk(path) else 'DELETE'}")
        if not names:
            # This writes the header, so that a file of 0 bytes is one that has lost its contents.
            connection.execute("PRAGMA user_version=0")
    except sqlite3.OperationalError as error:
        # Another process is using the file, in a mode that serves as well.
        if "locked" not in str(error):
            raise


def on_local_disk(path: Path, mounts: Path = Path("/proc/self/mounts")) -> bool:
    try:
        lines = mounts.read_text(errors="replace").splitlines()
    except OSError:
        return False
    kinds = {}
    for line in lines:
        _, point, kind, *_ = line.split()
        kinds[re.sub(r"\\([0-7]{3})", lambda code: chr(int(code[1], 8)), point)] = kind
    folders = (str(folder) for folder in path.resolve().parents)
    return next((kinds[folder] for folder in folders if folder in kinds), "") in _LOCAL_FILESYSTEMS
