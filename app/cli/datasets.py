"""The command that exports a gallery as training data."""

from contextlib import closing
from pathlib import Path
from typing import Annotated

import typer
from typer import Option

from app.cli.options import ConfigOption, DataDirectoryOption, StoreUrlOption
from app.settings import load_settings

commands = typer.Typer()


@commands.command("export-dataset")
def export_confirmed_sightings(
    output_directory: Annotated[Path, Option("--out", help="The directory to create.")],
    data_directory: DataDirectoryOption = None,
    store_url: StoreUrlOption = None,
    config_path: ConfigOption = None,
) -> None:
    """Write the confirmed sightings of named people as a dataset in the layout `folders`, with ids for names."""
    from gallery.db.database import Database, get_existing_location
    from gallery.maintenance.dataset_export import export_dataset

    settings = load_settings(config_path, data=data_directory, store=store_url)
    location = get_existing_location(settings.data, settings.store_url)
    with closing(Database(location, upgrade=False)) as database:
        summary = export_dataset(database, output_directory, "crosscam export-dataset")
    print(
        f"Wrote {summary.image_count} crops of {summary.identity_count} people to {output_directory}. "
        f"People on several cameras, whom evaluation needs: {summary.multi_camera_identity_count}. "
        "Erasure does not reach these files."
    )
