"""Publishing records over HTTP or from a file."""
