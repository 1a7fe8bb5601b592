"""The Gradio pages. They call the same functions as the REST routes."""
