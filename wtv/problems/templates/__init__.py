"""Problem templates: the bundled ones by domain, and what a template of your own needs."""

from wtv.problems.templates.base import Draw, Problem, only, template

__all__ = ["Draw", "Problem", "only", "template"]
