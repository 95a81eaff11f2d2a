"""Sphinx configuration. `make docs` builds the site."""

import logging
import re
from importlib import import_module
from importlib.metadata import version as get_version

from sphinx.util.logging import getLogger

project = "pai-torch"
release = get_version(project)
extensions = ["myst_parser", "sphinx.ext.autodoc", "sphinx.ext.napoleon", "sphinx_click"]

# The theme sets the root logger to the INFO level, at which importing ArviZ logs.
logging.getLogger("arviz").setLevel(logging.WARNING)

html_theme = "furo"
html_show_copyright = False
maximum_signature_line_length = 100
toc_object_entries_show_parents = "hide"

# GitHub renders the same ```math fences and heading anchors.
myst_fence_as_directive = ["math"]
myst_heading_anchors = 3

autodoc_default_options = {
    "members": True,
    "undoc-members": True,
    # Members that these classes or their bases define belong to other libraries.
    "inherited-members": "BaseEstimator, BaseException, Env, Kernel, Module, _MetadataRequester, tuple",
    "exclude-members": (
        "export_state, from_state, score, set_fit_request, set_partial_fit_request, set_predict_request, "
        "set_score_request"
    ),
}
autodoc_inherit_docstrings = False
autodoc_member_order = "groupwise"
python_use_unqualified_type_names = True
napoleon_custom_sections = [("Attributes", "params_style")]
napoleon_use_param = False

PUBLIC_PACKAGE_NAMES = [
    "pai_torch",
    *(f"pai_torch.{name}" for name in ("bayesopt", "diffusion", "filtering", "inference", "models", "rl")),
]
INLINE_MARKUP_PATTERN = re.compile(r"`+(?P<code>[^`]+)`+|[*|]")


def convert_inline_markup(app, object_type, name, documented_object, options, lines):
    """Convert a docstring's code spans to reStructuredText literals, and escape `*` and `|` outside of them."""

    def convert_match(match):
        if match["code"]:
            # An escaped space is invisible, and lets a literal touch the adjacent character.
            return rf"\ ``{match['code']}``\ "
        return rf"\{match[0]}"

    # A NamedTuple generates this docstring for each of its fields.
    lines[:] = [line for line in lines if not line.startswith("Alias for field number")]
    text = INLINE_MARKUP_PATTERN.sub(convert_match, "\n".join(lines))
    lines[:] = [line.removesuffix("\\ ") for line in text.split("\n")]


def convert_repository_links(app, document_name, source):
    """Make a link to a Markdown file outside of docs/ a download, as a link to any other file there is."""
    source[0] = re.sub(r"\]\((\.\./[^)#]+\.md)[^)]*\)", r"](path:\1)", source[0])


def check_public_names(app, environment):
    """Warn about each name in the `__all__` of a public package that the API reference lacks."""
    documented_names = environment.domains.python_domain.objects
    for package_name in PUBLIC_PACKAGE_NAMES:
        for name in import_module(package_name).__all__:
            if f"{package_name}.{name}" not in documented_names:
                getLogger(__name__).warning(f"docs/api has no entry for {package_name}.{name}")


def setup(app):
    app.connect("env-check-consistency", check_public_names)
    # The usage line lists the arguments, and sphinx-click fails on one with an empty metavar.
    app.connect("sphinx-click-process-arguments", lambda app, context, lines: lines.clear())
    app.connect("source-read", convert_repository_links)
    # A priority below the default of 500 runs before Napoleon adds its own markup.
    app.connect("autodoc-process-docstring", convert_inline_markup, priority=400)
