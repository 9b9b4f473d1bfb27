"""What forward is called with. `resolve` chooses it; the other files are its sources."""
