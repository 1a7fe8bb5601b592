"""The REST API and the browser page, behind one token. Never imports torch."""
