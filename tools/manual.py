"""A MkDocs hook. The site has the repository's layout, so a link works in both."""

from pathlib import Path

from mkdocs.config.defaults import MkDocsConfig
from mkdocs.structure.files import File, Files

ROOT = Path(__file__).parents[1]
PAGES = ("README.md", "docs/*.md", "shared/*.md", "packages/*/*.md")
ATTACHMENTS = ("LICENSE", "docs/*.css", "docs/*.svg", "packages/*/examples/*.py")


def on_files(files: Files, config: MkDocsConfig) -> Files:
    of_theme = [file for file in files if file.src_dir != config.docs_dir]
    paths = [path for pattern in PAGES + ATTACHMENTS for path in ROOT.glob(pattern)]
    places = (str(ROOT), config.site_dir, config.use_directory_urls)
    return Files([*of_theme, *(File(path.relative_to(ROOT).as_posix(), *places) for path in paths)])
