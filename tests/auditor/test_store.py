"""Opening databases: migrations, journals, and one-line errors."""

import contextlib
import sqlite3
from pathlib import Path

import pytest
from alembic.autogenerate import compare_metadata
from alembic.migration import MigrationContext

from auditor.reports import Job, origin
from gradaudit_auditor.errors import AuditorError
from gradaudit_auditor.offline import import_batches
from gradaudit_auditor.queries import open_database
from gradaudit_auditor.store import schema
from gradaudit_auditor.store.database import on_local_disk
from gradaudit_auditor.store.writer import Store


def execute(path, statement):
    with contextlib.closing(sqlite3.connect(path, isolation_level=None)) as connection:
        connection.execute(statement)


def test_the_migrations_build_the_schema_that_the_code_uses(db):
    with contextlib.closing(Store(db)) as store, store.database.transaction() as connection:
        context = MigrationContext.configure(
            connection, opts={"version_table": schema.VERSION_TABLE}
        )
        assert compare_metadata(context, schema.metadata) == []
        assert store.database.revision(connection) == schema.REVISION


def test_a_reader_creates_nothing(sqlite):
    with pytest.raises(AuditorError, match="there is no database at"):
        open_database(sqlite).runs()
    assert not Path(sqlite).exists()


@pytest.mark.parametrize(
    ("harm", "message"),
    [
        (lambda path: Path(path).write_bytes(b"junk" * 2000), "is damaged"),
        (lambda path: Path(path).write_bytes(Path(path).read_bytes()[:9000]), "is damaged"),
        (lambda path: execute(path, "UPDATE incidents SET body = '{'"), "is damaged"),
        (lambda path: execute(path, "UPDATE gradaudit_version SET version_num = '9'"), "newer"),
    ],
)
def test_a_bad_database_gets_one_line(sqlite, harm, message):
    import_batches(sqlite, [Job().batch(0, origin(3))])
    harm(sqlite)
    with pytest.raises(AuditorError, match=message) as error:
        open_database(sqlite).incidents()
    assert sqlite in str(error.value)


def test_another_program_s_database_is_left_alone(sqlite):
    execute(sqlite, "CREATE TABLE recipes (name)")
    before = Path(sqlite).read_bytes()
    with pytest.raises(AuditorError, match="another program"):
        Store(sqlite)
    assert Path(sqlite).read_bytes() == before


def test_an_error_never_shows_a_password(postgres):
    url = postgres.url("absent").replace("test@", "test:hunter2@")
    with pytest.raises(AuditorError, match="does not exist") as error:
        open_database(url).runs()
    assert "hunter2" not in str(error.value)


def test_a_path_may_hold_what_a_uri_may_not(tmp_path):
    path = tmp_path / "a b?c#%41" / "auditor.db"
    import_batches(path, [Job().batch(0, origin(3))])
    assert path.exists()
    assert len(open_database(path).runs()) == 1


def test_wal_is_for_local_disks_only(tmp_path):
    mounts = tmp_path / "mounts"
    mounts.write_text("/dev/a / ext4 rw 0 0\nserver:/x /shared\\040data nfs4 rw 0 0\n")
    assert on_local_disk(Path("/shared/a.db"), mounts)
    assert not on_local_disk(Path("/shared data/run/a.db"), mounts)
    assert not on_local_disk(Path("/a.db"), tmp_path / "unknown")
