"""`crosscam keys`: manage API keys on the host, whether or not the service is running."""

from collections.abc import Iterator
from contextlib import closing, contextmanager
from typing import TYPE_CHECKING, Annotated, Literal

import typer
from typer import Argument, Option

from app.cli.options import ConfigOption, DataDirectoryOption, ServiceUrlOption, StoreUrlOption
from app.settings import Settings, load_settings
from runtime.common.errors import UserError

if TYPE_CHECKING:
    import sqlalchemy as sa

    from gallery.repositories.api_keys import ApiKey

commands = typer.Typer(help="Add, list and revoke keys, on the machine that stores the gallery.", no_args_is_help=True)

KeyNameArgument = Annotated[str, Argument(metavar="name", help="The key's name, which the audit log shows.")]
AUDIT_ACTOR = "crosscam keys"
MAX_NAME_LENGTH = 200


@contextmanager
def _open_write_transaction(settings: Settings) -> Iterator["sa.Connection"]:
    from gallery.db.database import Database, get_existing_location

    location = get_existing_location(settings.data, settings.store_url)
    with (
        closing(Database(location, upgrade=False, data_directory=settings.data)) as database,
        database.write_transaction() as connection,
    ):
        yield connection


def _get_configured_key(connection: "sa.Connection", settings: Settings) -> "ApiKey | None":
    """Return the admin key of the setting `api_key`. Clients put stored keys in the same variable; those give None."""
    from gallery.repositories import api_keys

    if settings.api_key is None:
        return None
    key_digest = api_keys.hash_secret(settings.api_key.get_secret_value())
    if api_keys.find_key_by_digest(connection, key_digest) or api_keys.is_key_revoked(connection, key_digest):
        return None
    return api_keys.ApiKey(None, api_keys.CONFIGURED_KEY_NAME, "admin", None, key_digest)


@commands.command("add")
def add_key(
    name: KeyNameArgument,
    role: Annotated[Literal["viewer", "operator", "admin"], Option("--role", help="The key's role.")] = "viewer",
    data_directory: DataDirectoryOption = None,
    store_url: StoreUrlOption = None,
    config_path: ConfigOption = None,
) -> None:
    """Create a key and print its secret, which cannot be shown again."""
    from gallery.repositories import api_keys

    name = name.strip()
    if not 1 <= len(name) <= MAX_NAME_LENGTH or not name.isprintable():
        raise UserError(f"a key's name must be one line of 1 to {MAX_NAME_LENGTH} characters, got {name!r}")
    settings = load_settings(config_path, data=data_directory, store=store_url)
    with _open_write_transaction(settings) as connection:
        _, secret = api_keys.create_key(connection, name, role, AUDIT_ACTOR)
    print(secret)


@commands.command("list")
def list_keys(
    data_directory: DataDirectoryOption = None, store_url: StoreUrlOption = None, config_path: ConfigOption = None
) -> None:
    """Print each key's role, creation time and name."""
    from app.timestamps import format_time
    from gallery.repositories import api_keys

    settings = load_settings(config_path, data=data_directory, store=store_url)
    with _open_write_transaction(settings) as connection:
        for key in api_keys.list_keys(connection):
            print(f"{key.role:9}{format_time(key.created or 0)}  {key.name}")


@commands.command("revoke")
def revoke_key(
    name: KeyNameArgument,
    data_directory: DataDirectoryOption = None,
    store_url: StoreUrlOption = None,
    config_path: ConfigOption = None,
) -> None:
    """Revoke a key, and end its sessions and streams."""
    from gallery.repositories import api_keys

    settings = load_settings(config_path, data=data_directory, store=store_url)
    with _open_write_transaction(settings) as connection:
        key = api_keys.get_key_by_name(connection, name)
        has_configured_key = _get_configured_key(connection, settings) is not None
        api_keys.revoke_key(connection, key.id, AUDIT_ACTOR, has_configured_key=has_configured_key)
    print(f"Revoked {name}")


@commands.command("link")
def print_sign_in_link(
    name: Annotated[
        str | None, Argument(metavar="name", help="The key to sign in with; an admin key by default.")
    ] = None,
    service_url: ServiceUrlOption = None,
    data_directory: DataDirectoryOption = None,
    store_url: StoreUrlOption = None,
    config_path: ConfigOption = None,
) -> None:
    """Print a link that signs in to the page as that key. It works once, within 15 minutes."""
    from gallery.repositories import api_keys

    settings = load_settings(config_path, data=data_directory, store=store_url, url=service_url)
    with _open_write_transaction(settings) as connection:
        key: ApiKey | None
        if name:
            key = api_keys.get_key_by_name(connection, name)
        else:
            admin_keys = (stored_key for stored_key in api_keys.list_keys(connection) if stored_key.role == "admin")
            key = _get_configured_key(connection, settings) or next(admin_keys, None)
        if key is None:
            raise UserError("there is no stored admin key; add one with `crosscam keys add NAME --role admin`")
        sign_in_link = api_keys.create_sign_in_link(connection, key, settings.service_url)
    print(sign_in_link)
