"""Commands that act on the whole installation: `migrate`, `rebuild`, `rekey` and `topics`."""
