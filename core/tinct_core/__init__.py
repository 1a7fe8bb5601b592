"""What the web app, the worker and the commands share. Only `engine` imports torch."""
