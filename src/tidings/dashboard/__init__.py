"""The web dashboard for tenants and the operator. Business rules belong in `tidings.control`."""
