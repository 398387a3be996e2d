-- While a stage defers a tenant's burst, `next_offset` is the oldest unprocessed record's. Every record before
-- `head_offset` has been processed, except each deferred tenant's from its cursor on. `tenant_cursors` maps a
-- tenant's hash to [offset, timestamp].
alter table checkpoints add head_offset bigint, add tenant_cursors jsonb not null default '{}';
