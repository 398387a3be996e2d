-- The events that the fan-out has acknowledged but not yet routed, because their tenant's filters are slow: those of
-- one tenant in one partition of `events`, from `start_position` up to but excluding `end_position`.
-- A position is the record's offset * 2^20 + the event's index in that record.
create table deferred_ranges (
    partition int,
    tenant_hash text,
    start_position bigint not null,
    end_position bigint not null,
    primary key (partition, tenant_hash)
);
