"""A file for each page, with its template of the same name in `templates/`."""
