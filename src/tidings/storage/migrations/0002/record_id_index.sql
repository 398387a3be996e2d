-- An index of hashes is a third of the size of an index of UUIDs in text. A hash index would be as small, but
-- its inserts take linear time if many events share a record id. The index includes nulls, because the planner
-- ignores the statistics of a partial expression index.
drop index events_record_id_idx;
create index on events (hashtext(record_id));
analyze events;  -- autovacuum does not analyze partitions that no longer change
