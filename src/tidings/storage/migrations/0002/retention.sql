-- The progress of each kind whose retention is shorter than that of the history partitions. Days are counted
-- from the Unix epoch.
create table retention_progress (
    kind text primary key,
    deleted_before_day int not null default 0,
    compacted_before_day int not null default 0
);
