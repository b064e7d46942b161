"""Sphinx's settings for `make docs`. The site is the README, the manual and the docstrings."""

import gradkeel

project, release = "gradkeel", gradkeel.__version__
extensions = ["myst_parser", "sphinx.ext.autodoc", "sphinx.ext.napoleon"]
html_theme = "furo"
html_show_copyright = False
myst_heading_anchors = 4
napoleon_use_ivar = True
autodoc_default_options = {"members": True}
autodoc_member_order = "bysource"

# A reference to one of our public names must lead somewhere. Those to other libraries would need
# their sites, and the build is offline.
nitpicky = True
nitpick_ignore_regex = [("py:.*", r"(?!gradkeel\.).*|.*\._.*")]


def skip_repeats(app, what, name, member, skip, options):
    """Describe a name that the top level exports only there."""
    package = app.env.temp_data.get("autodoc:module")
    return True if package != "gradkeel" and getattr(gradkeel, name, None) is member else None


def setup(app):
    app.connect("autodoc-skip-member", skip_repeats)
