"""Takes jobs from the queue and supervises the engine's process for each. Never imports torch."""
