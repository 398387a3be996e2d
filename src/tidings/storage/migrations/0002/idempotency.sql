-- Both columns are null for a key that issued a secret. Such a key is never pruned.
alter table idempotency_keys add column request_hash bytea, add column response bytea;

create index on idempotency_keys (created_at) where response is not null;
