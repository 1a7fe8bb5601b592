"""The Gradio page. It calls the same functions as the REST routes."""
