"""kernsmith: an auto-tuning tensor compiler."""
