"""Trains one run folder. Runs as its own process, and knows nothing of Redis or HTTP."""

import os

# Set before the libraries load, since they start warning of parts that Tinct does not use while they do.
os.environ.setdefault("TRANSFORMERS_VERBOSITY", "error")
os.environ.setdefault("DIFFUSERS_VERBOSITY", "error")
