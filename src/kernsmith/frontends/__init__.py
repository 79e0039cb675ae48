"""Front ends: foreign formats, turned into modules."""
