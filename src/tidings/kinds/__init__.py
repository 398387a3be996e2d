"""The three kinds of event. Each package holds rules without I/O and exports one `Kind` value."""
