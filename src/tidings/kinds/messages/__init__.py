"""Messages: any other event, such as `invoice.paid`. Pure rules, no I/O."""
