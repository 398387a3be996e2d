"""Creating, editing, importing, testing and deleting endpoints, and approving their origins."""
