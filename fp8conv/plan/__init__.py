"""From headers and a recipe to a complete plan, before any tensor is read."""
