-- Release 0.1.0 skips the topic records that it cannot decode, and does not check for a newer schema. These
-- renames fence it out: its configuration poll reads `erased_revision`, and its start-up reads `partitions`.

-- Its processes may still be running. Their transactions lock one of these two tables before any other.
lock table installation, positions;

alter table installation rename erased_revision to erasure_revision;
alter table installation rename partitions to partition_count;
