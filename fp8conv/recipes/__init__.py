"""Recipes: from YAML to formats, methods and rules."""
