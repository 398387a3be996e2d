-- The highest revision of a pruned tombstone. A worker whose cache is older reloads all configuration.
alter table installation add pruned_revision bigint not null default 0;
