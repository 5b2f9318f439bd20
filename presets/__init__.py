"""Built-in presets, as TOML job files."""
