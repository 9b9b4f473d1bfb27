"""The frozen records that every other part speaks. Those in a report are also its JSON."""
