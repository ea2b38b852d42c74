"""Output formats: the terminal, the HTML report, CSV, Markdown, LaTeX and Perfetto traces."""
