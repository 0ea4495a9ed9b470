"""What MkDocs adds to docs/: the README as the home page, the examples' source, and the reference."""

import re
from pathlib import Path

from mkdocs.config.defaults import MkDocsConfig
from mkdocs.structure.files import File, Files, InclusionLevel
from mkdocs.structure.pages import Page

from tools.reference import Reference

ROOT = Path(__file__).parents[1]
_REFERENCE = Reference(ROOT / "docs/reference")


def on_files(files: Files, config: MkDocsConfig) -> Files:
    readme = re.sub(r'(\]\(|src=")docs/', r"\1", (ROOT / "README.md").read_text())
    files.append(File.generated(config, "index.md", content=readme))
    for path in ROOT.glob("examples/[!_]*.py"):
        name = f"examples/{path.name}"
        text = f"# {name}\n\n```python\n{path.read_text()}```\n"
        files.append(File.generated(config, f"{name}.md", content=text, inclusion=InclusionLevel.NOT_IN_NAV))
    return files


def on_page_markdown(markdown: str, page: Page, config: MkDocsConfig, files: Files) -> str:
    """Links that leave docs/ lead to the pages that `on_files` made."""
    markdown = re.sub(r"\]\(((?:\.\./)*)\.\./README\.md", r"](\1index.md", markdown)
    markdown = re.sub(r"\]\(((?:\.\./)*)\.\./(examples/\w+\.py)", r"](\1\2.md", markdown)
    return _REFERENCE.filled(markdown)
