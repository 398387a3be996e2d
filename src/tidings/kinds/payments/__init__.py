"""Payment events: parsing, the per-payment state machine and routing. Pure rules, no I/O."""
