"""A MkDocs hook. The site has the repository's layout, so a link works in both."""

import ast
from pathlib import Path

from mkdocs.config.defaults import MkDocsConfig
from mkdocs.structure.files import File, Files
from mkdocs.structure.pages import Page

ROOT = Path(__file__).parents[1]
PAGES = ("README.md", "docs/*.md", "shared/*.md", "packages/*/*.md")
ATTACHMENTS = ("LICENSE", "docs/*.css", "docs/*.svg", "packages/*/examples/*.py")
PACKAGES = {"core": ROOT / "shared"} | {
    path.parent.name: path.parent for path in sorted(ROOT.glob("packages/*/pyproject.toml"))
}
API_INDEX = "docs/api.md"
SUBMODULES = {"core": ("patching", "testing"), "linattn": ("fla",)}
# samebits-models builds on these. They aren't for users.
BETWEEN_PACKAGES = ("samebits.linattn.integrations.engine", "samebits.linattn.integrations.samples")


def documented_modules(package: str) -> list[str]:
    top = f"samebits.{package.replace('-', '_')}"
    files = sorted(PACKAGES[package].glob("src/samebits/*/integrations/[!_]*.py"))
    inner = [*SUBMODULES.get(package, ()), *(f"integrations.{path.stem}" for path in files)]
    return [x for x in (top, *(f"{top}.{name}" for name in inner)) if x not in BETWEEN_PACKAGES]


def exported_names(package: str, module: str) -> list[str]:
    """Functions first. `__all__` is read from the source, since importing torch is slow."""
    path = PACKAGES[package].joinpath("src", *module.split("."))
    source = (path / "__init__.py" if path.is_dir() else path.with_suffix(".py")).read_text("utf-8")
    (names,) = (
        ast.literal_eval(line.value)
        for line in ast.parse(source).body
        if isinstance(line, ast.Assign) and ast.unparse(line.targets[0]) == "__all__"
    )
    own = set(names) - set(SUBMODULES.get(package, ()))
    return sorted(own, key=lambda name: (name[0].isupper(), name))


def api_page(package: str) -> str:
    sections = [
        f"::: {module}\n    options:\n      members: {exported_names(package, module)}"
        for module in documented_modules(package)
    ]
    return "\n\n".join([f"# samebits-{package}", *sections])


def on_config(config: MkDocsConfig) -> None:
    reference = [API_INDEX, *({x: f"docs/api/{x}.md"} for x in PACKAGES)]
    config["nav"].append({"API": reference})
    python = config.plugins["mkdocstrings"].config.handlers["python"]
    python["paths"] = [str(folder / "src") for folder in PACKAGES.values()]


def on_files(files: Files, config: MkDocsConfig) -> Files:
    of_theme = [file for file in files if file.src_dir != config.docs_dir]
    paths = [path for pattern in PAGES + ATTACHMENTS for path in ROOT.glob(pattern)]
    places = (str(ROOT), config.site_dir, config.use_directory_urls)
    written = [File(path.relative_to(ROOT).as_posix(), *places) for path in paths]
    api = [File.generated(config, f"docs/api/{x}.md", content=api_page(x)) for x in PACKAGES]
    return Files([*of_theme, *written, *api])


def on_page_markdown(markdown: str, page: Page, config: MkDocsConfig, files: Files) -> str:
    """These links would be dead in the repository, which has no API pages."""
    if page.file.src_uri != API_INDEX:
        return markdown
    lines = [markdown, "## Packages", "", "| Package | Modules |", "|---|---|"]
    for package in PACKAGES:
        links = ", ".join(f"[`{name}`][{name}]" for name in documented_modules(package))
        lines.append(f"| [{package}](api/{package}.md) | {links} |")
    return "\n".join(lines)
