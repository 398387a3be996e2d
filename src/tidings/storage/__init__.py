"""PostgreSQL access: the connection pool, migrations, the configuration cache and shared tables."""
