"""Writes every generated file."""

from dashboards.files import generated

for path, text in generated().items():
    path.write_text(text, encoding="utf-8")
