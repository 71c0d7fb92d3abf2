"""Word files, written with python-docx. `document.render_docx` assembles a file."""
