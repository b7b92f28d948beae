"""Reads run formats 1 to 5 as the current one. Their files are never rewritten."""

# ruff: noqa: F401
from capsjax._runs._migrations._config import has_manifest, migrate_config
from capsjax._runs._migrations._data import (
    read_legacy_dataset,
    reopen_legacy_dataset,
    with_legacy_readers,
)
from capsjax._runs._migrations._defaults import takes_changed_default
from capsjax._runs._migrations._orbax import migrated_checkpoint, needs_migration
