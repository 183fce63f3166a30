"""Invalid PostgreSQL URLs, unresponsive peers, and connections that fail during a commit."""

import socket
from contextlib import closing

import pytest
import sqlalchemy as sa

from gallery.db import postgresql
from gallery.db.database import UNAVAILABLE_ERRORS, Database
from gallery.repositories.metadata import get_metadata_value, set_metadata_value
from runtime.common.errors import UserError
from tests.support.processes import find_free_port


def interrupt_commit(connection, monkeypatch, is_stored):
    """Make the server terminate `connection` just after its COMMIT if `is_stored`, and otherwise just before."""

    def commit_and_terminate():
        if is_stored:
            sa.Connection.commit(connection)
        connection.exec_driver_sql("SELECT pg_terminate_backend(pg_backend_pid())")

    monkeypatch.setattr(connection, "commit", commit_and_terminate)


@pytest.mark.parametrize(
    "url_template", ["postgresql://me:s3cret@127.0.0.1:{}/a", "postgresql://me:a@s3cret@127.0.0.1/a", "s3cret"]
)
def test_connection_error_omits_password(url_template):
    with pytest.raises(UserError) as error:
        Database(url_template.format(find_free_port()))
    assert "s3cret" not in str(error.value)


def test_client_and_server_use_short_keepalives(database_url):
    with closing(Database(database_url)) as database, closing(database.open_session()) as session:
        assert session.exec_driver_sql("SHOW tcp_keepalives_idle").scalar() == "10"
        assert session.exec_driver_sql("SHOW tcp_user_timeout").scalar() == "25000"
        with socket.fromfd(session.connection.fileno(), socket.AF_INET, socket.SOCK_STREAM) as client_socket:
            assert client_socket.getsockopt(socket.IPPROTO_TCP, socket.TCP_KEEPIDLE) == 10


def test_idle_writer_loses_write_lock(database_url, monkeypatch):
    with closing(Database(database_url)) as idle_database, closing(Database(database_url)) as active_database:

        def write_during_idle_transaction():
            with idle_database.write_transaction() as idle_connection:
                set_metadata_value(idle_connection, "idle", "1")
                monkeypatch.setattr(postgresql, "SILENCE_TIMEOUT_SECONDS", 30)
                with active_database.write_transaction() as active_connection:
                    set_metadata_value(active_connection, "active", "1")

        monkeypatch.setattr(postgresql, "SILENCE_TIMEOUT_SECONDS", 0.5)
        with pytest.raises(UNAVAILABLE_ERRORS):
            write_during_idle_transaction()
        with idle_database.read_transaction() as connection:
            assert (get_metadata_value(connection, "idle"), get_metadata_value(connection, "active")) == (None, "1")


def test_interrupted_commit_reports_actual_outcome(database_url, monkeypatch):
    with closing(Database(database_url)) as database:

        def write_value(value, is_stored):
            with database.write_transaction() as connection:
                set_metadata_value(connection, "value", value)
                interrupt_commit(connection, monkeypatch, is_stored)

        write_value("stored", is_stored=True)
        with pytest.raises(sa.exc.OperationalError):
            write_value("lost", is_stored=False)
        with database.read_transaction() as connection:
            assert get_metadata_value(connection, "value") == "stored"
        monkeypatch.setattr(postgresql, "OUTCOME_TIMEOUT_SECONDS", 0)
        with pytest.raises(postgresql.OutcomeUnknownError):
            write_value("unknown", is_stored=True)
