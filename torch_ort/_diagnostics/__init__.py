"""Reports on what ran, why, and what it cost."""
