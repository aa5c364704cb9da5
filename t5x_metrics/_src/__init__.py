"""The code behind the public modules. Nothing in here is public.

A folder imports only from those before it in `[tool.importlinter]` of pyproject.toml.
"""
