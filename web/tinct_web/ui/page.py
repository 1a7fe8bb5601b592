"""The page: a new job on the left, one job's progress on the right."""

import gradio as gr

from tinct_core.datasets import Datasets
from tinct_core.queue import JobQueue
from tinct_web.ui.form import NewJobForm
from tinct_web.ui.watch import JobPanel

# System fonts, so that the browser asks no other host for any.
THEME = gr.themes.Default(
    primary_hue="indigo", font=["system-ui", "sans-serif"], font_mono=["ui-monospace", "monospace"]
).set(block_info_text_color="*neutral_500", block_info_text_color_dark="*neutral_400")
STYLE = """
.tinct-error { color: var(--error-text-color); white-space: pre-wrap; overflow-wrap: anywhere; }
.tinct-status progress { width: 100%; accent-color: var(--color-accent); }
.tinct-previews { display: grid; grid-template-columns: repeat(auto-fill, minmax(128px, 1fr)); gap: 8px; }
.tinct-previews figure { margin: 0 !important; text-align: center; }
.tinct-previews img { width: 100%; margin: 0 !important; border-radius: 6px; }
#log textarea { font: 12px/1.4 var(--font-mono); }
"""
HOUR = 3600


def build_page(queue: JobQueue, datasets: Datasets) -> gr.Blocks:
    page = gr.Blocks(title="Tinct", analytics_enabled=False, delete_cache=(HOUR, 24 * HOUR))
    with page:
        gr.Markdown("# Tinct")
        with gr.Row():
            with gr.Column(scale=2):
                form = NewJobForm(queue, datasets)
            with gr.Column(scale=3):
                panel = JobPanel(queue)
        panel.follow(page, form.started)
    return page
