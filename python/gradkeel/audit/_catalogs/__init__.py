"""Audits of many named operations."""

# Saved reproducers import it from here.
from gradkeel.audit._catalogs.catalogs import catalog_of as catalog_of
