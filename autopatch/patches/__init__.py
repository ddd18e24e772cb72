"""The patches, in a folder for each upstream target. lifecycle/catalog.py lists them."""
