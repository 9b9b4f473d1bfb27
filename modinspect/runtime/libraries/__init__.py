"""What is known of each outside library, one file for each."""
