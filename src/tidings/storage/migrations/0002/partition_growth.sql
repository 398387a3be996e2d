-- Has a row while `migrate` is raising `installation.partition_count` to `target_count`. No role runs meanwhile.
create table partition_growth (
    only_row boolean primary key default true check (only_row),
    target_count int not null,
    sender_saved_at bigint not null  -- the time of the oldest sender checkpoint when the growth began
);
