"""Audit events: an organization's or an enterprise's log, sent as OCSF. Pure rules, no I/O."""
