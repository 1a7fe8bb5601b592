"""The REST API and the pages, behind one token. Never imports torch."""
