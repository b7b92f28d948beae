"""Reads run formats 1 to 4 as the current one. Their files are never rewritten."""

# ruff: noqa: F401
from capsjax._runs._migrations._config import migrate_config
from capsjax._runs._migrations._data import read_as_then
from capsjax._runs._migrations._defaults import takes_changed_default
from capsjax._runs._migrations._orbax import migrated_checkpoint, needs_migration
