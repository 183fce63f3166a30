"""Events for the delivery tests."""

from gallery.repositories import change_log


def publish_offline_events(gallery, cameras):
    with gallery.write_transaction() as connection:
        change_log.publish_events(connection, "camera_offline", [{"camera": camera} for camera in cameras])
