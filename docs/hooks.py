"""MkDocs hooks that copy linked files from outside ``docs`` into the site, and rewrite the links."""

import re
from pathlib import Path

from mkdocs.structure.files import File

ROOT = Path(__file__).parents[1]
EXTERNAL_FILE_PATTERNS = ("CONTRIBUTING.md", "notebooks/*.ipynb", "echotorch/models/LICENCE.txt")


def on_files(files, config):
    for pattern in EXTERNAL_FILE_PATTERNS:
        for path in ROOT.glob(pattern):
            files.append(File.generated(config, path.relative_to(ROOT).as_posix(), abs_src_path=str(path)))


def on_page_markdown(markdown, **_):
    markdown = markdown.replace("](docs/", "](")  # links from CONTRIBUTING.md
    return re.sub(r"\]\(\.\./((?:\.\./)*(?:notebooks/|echotorch/|CONTRIBUTING))", r"](\1", markdown)
