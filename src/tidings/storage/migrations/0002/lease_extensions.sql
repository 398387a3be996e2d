-- Lease durations above the default that some worker is using, because its round trip to the database is
-- long. A configuration change waits for the longest one that has not expired.
create table lease_extensions (
    duration_ms int primary key,
    expires_at bigint not null
);
