"""Stage offsets: lag metrics, and resetting a checkpoint that is out of its topic's range."""
