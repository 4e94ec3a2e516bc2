"""The manifest: what was written, from what, how, and how well."""
