import importlib.util
import logging
import os

import pytest

from auditor.harness import ProcessAuditor, ThreadAuditor, closing_all
from auditor.postgres import Postgres, find_binaries


@pytest.fixture(scope="session")
def postgres():
    binaries = find_binaries()
    if binaries is None or importlib.util.find_spec("psycopg") is None:
        if os.environ.get("CI") == "true":
            pytest.fail("CI must install PostgreSQL and psycopg")
        pytest.skip("PostgreSQL is not installed")
    server = Postgres(binaries)
    yield server
    server.close()


@pytest.fixture
def sqlite(tmp_path):
    return str(tmp_path / "auditor.db")


@pytest.fixture(params=["sqlite", "postgresql"])
def db(request):
    if request.param == "sqlite":
        return request.getfixturevalue("sqlite")
    return request.getfixturevalue("postgres").new_database()


@pytest.fixture
def start(caplog):
    """Start auditors in threads. Any error inside one fails the test."""
    yield from closing_all(ThreadAuditor)
    crashes = [r for r in caplog.get_records("call") if r.exc_info and r.levelno >= logging.ERROR]
    assert not crashes


@pytest.fixture
def spawn():
    yield from closing_all(ProcessAuditor)
