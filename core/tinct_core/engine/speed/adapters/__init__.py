"""Faster forward passes for peft's adapter layers, which keep peft's parameters and so their names in checkpoints."""
