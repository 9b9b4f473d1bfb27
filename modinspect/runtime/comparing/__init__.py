"""Runs for comparing models: one model's architecture, and two models' values call by call."""
