"""MkDocs's hooks: the site has the repository's layout, so the same links work in both."""

import re
from pathlib import Path

from mkdocs.config.defaults import MkDocsConfig
from mkdocs.structure.files import File, Files
from mkdocs.structure.pages import Page

_ROOT = Path(__file__).parent.parent
_PAGES = ("*.md", "docs/*.md")
_LINK = re.compile(r"\]\(([^)#:]+)[)#]")  # to a file of the repository


def on_files(files: Files, config: MkDocsConfig) -> Files:
    """Returns the theme's files, the pages, and each file that a page links to."""
    paths = {_ROOT / "docs/site.css"}
    for pattern in _PAGES:
        for page in _ROOT.glob(pattern):
            paths.add(page)
            paths.update((page.parent / x).resolve() for x in _LINK.findall(page.read_text()))
    site = [file for file in files if file.src_dir != config.docs_dir]
    for path in sorted(filter(Path.is_file, paths)):
        name = path.relative_to(_ROOT).as_posix()
        site.append(File(name, str(_ROOT), config.site_dir, config.use_directory_urls))
    return Files(site)


def on_page_markdown(markdown: str, page: Page, **_: object) -> str:
    """Has mkdocstrings show the docstring of each name that the reference lists."""
    if page.file.name == "reference":
        for name in dict.fromkeys(re.findall(r"`(ppo_freeze\.\w+)`", markdown)):
            markdown += f"\n::: {name}\n"
    return markdown
