"""Commands on a whole gallery: backup, restore, move, reindex and doctor."""

from pathlib import Path
from typing import Annotated

import typer
from typer import Argument, Option

from app.cli.options import (
    ConfigOption,
    DataDirectoryOption,
    DetectorOption,
    DeviceOption,
    EmbedderOption,
    StoreUrlOption,
)
from app.settings import load_settings
from runtime.common.errors import UserError
from runtime.process_setup import suspend_garbage_collection

commands = typer.Typer()


@commands.command("backup")
def back_up_gallery(
    output_path: Annotated[Path, Argument(metavar="out", help="The file to write.")],
    data_directory: DataDirectoryOption = None,
    store_url: StoreUrlOption = None,
    config_path: ConfigOption = None,
) -> None:
    """Write a consistent snapshot of a gallery to a single file. The service can keep running."""
    from gallery.maintenance.backup import create_backup

    settings = load_settings(config_path, data=data_directory, store=store_url)
    report = create_backup(settings.data, settings.store_url, output_path)
    print(f"Wrote {report.description} to {output_path}")
    if report.key_file_names:
        print(
            "Camera passwords and webhook secrets are encrypted in it. To restore them on another machine, keep a copy "
            f"of {', '.join(report.key_file_names)} from the data directory, apart from the backup."
        )


@commands.command("restore")
def restore_gallery(
    backup_path: Annotated[Path, Argument(metavar="file", help="A file that `crosscam backup` wrote.")],
    previous_locations: Annotated[
        list[str] | None,
        Option(
            "--previous",
            help="Where to find erasures, revocations and encryption keys, if the original data directory was moved "
            "or lost: a copy of that directory, a later backup, or a PostgreSQL URL. Repeatable.",
        ),
    ] = None,
    data_directory: DataDirectoryOption = None,
    store_url: StoreUrlOption = None,
    config_path: ConfigOption = None,
) -> None:
    """Fill a new data directory or an empty database from a backup, and reapply later erasures and revocations."""
    from gallery.maintenance.backup import restore_backup

    settings = load_settings(config_path, data=data_directory, store=store_url)
    report = restore_backup(backup_path, settings.data, settings.store_url, previous_locations or [])
    print(f"Restored {report.description}")
    if report.applied_tombstone_count is None:
        print(
            "No record of what was erased or revoked after this backup was found, so it is as it was then. Before you "
            "serve it, restore again with --previous (a directory with the original tombstones.jsonl, or a later "
            "backup), or repeat those erasures and revocations."
        )
    else:
        print(f"Applied {report.applied_tombstone_count} erasures and revocations that followed the backup.")
    if report.key_file_names:
        print(
            f"Camera passwords and webhook secrets cannot be decrypted yet. Copy {', '.join(report.key_file_names)} "
            f"from the original data directory into {settings.data}, or enter those cameras' URLs and add the webhooks "
            "again. Everything else is restored."
        )


@commands.command("move")
def move_to_postgresql(
    target_url: Annotated[
        str | None, Option("--to", help="The URL of an empty PostgreSQL database; the setting `store` by default.")
    ] = None,
    data_directory: DataDirectoryOption = None,
    config_path: ConfigOption = None,
) -> None:
    """Move a data directory's gallery from SQLite to PostgreSQL. Stop the service first."""
    from gallery.maintenance.backup import move_gallery

    settings = load_settings(config_path, data=data_directory, store=target_url)
    if settings.store_url is None:
        raise UserError("give the database as --to postgresql://user@host/database")
    description = move_gallery(settings.data, settings.store_url)
    print(f"Moved {description}, and deleted the SQLite file. Serve with --store and the same --data.")


@commands.command("reindex")
def reindex_gallery(
    data_directory: DataDirectoryOption = None,
    store_url: StoreUrlOption = None,
    config_path: ConfigOption = None,
    device: DeviceOption = None,
    embedder_model: EmbedderOption = None,
) -> None:
    """Recompute a gallery's embeddings, so that it can be used with another embedder. Stop the service first."""
    settings = load_settings(config_path, data=data_directory, store=store_url, device=device, reid=embedder_model)
    from app.bootstrap import open_gallery
    from gallery.db.database import get_existing_location
    from reid.inference import Embedder

    get_existing_location(settings.data, settings.store_url)  # Raises, where open_gallery would create a gallery.
    embedder = Embedder(settings.reid, settings.device)
    with open_gallery(settings.data, embedder, reindex=True, url=settings.store_url) as gallery:
        print(f"{settings.data} holds {len(gallery.index)} crops, embedded by {settings.reid}")


@commands.command("doctor")
def print_diagnostics(
    data_directory: DataDirectoryOption = None,
    store_url: StoreUrlOption = None,
    config_path: ConfigOption = None,
    device: DeviceOption = None,
    detector_model: DetectorOption = None,
    embedder_model: EmbedderOption = None,
) -> None:
    """Check the device, the models, the database and each camera. The service can keep running."""
    settings = load_settings(
        config_path, data=data_directory, store=store_url, device=device, detector=detector_model, reid=embedder_model
    )
    with suspend_garbage_collection():
        from app.cli.doctor import run_diagnostics

    has_failure = False
    for result in run_diagnostics(settings):
        print(result.format_line(), flush=True)
        has_failure |= not result.passed
    raise typer.Exit(int(has_failure))
