"""What the web app, the worker and the commands share. Only `engine` imports torch."""

import os

# Set before the Hub's client loads. It would tell the Hub which libraries and versions are installed.
os.environ.setdefault("HF_HUB_DISABLE_TELEMETRY", "1")
