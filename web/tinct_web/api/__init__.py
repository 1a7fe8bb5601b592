"""The REST API. Routes translate HTTP; the logic is in `tinct_core`."""
