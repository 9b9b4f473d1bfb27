"""Small, readable models: for trying modinspect, and for its tests."""
