"""What the user asked for: targets, options and the config."""
