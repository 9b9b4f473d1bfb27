"""The findings of lint, in the formats that CI services read."""
