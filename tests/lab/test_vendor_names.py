"""An event name from the PMU event database is encoded and passed to the PMU."""

from tests.events.table_samples import LOADS, write_files


def test_view_opens_config_from_event_database(guest):
    directory = write_files(guest.create_directory(), {"cache.json": [LOADS]})

    guest.tool(
        "profile", "--engine", "raw", "--tables", directory, "-e", "loads.slow:pp", "--", "true", check=True
    )

    attr = guest.last_attr()
    assert (attr["config"], attr["config1"]) == (0x1CD, 0x40)
