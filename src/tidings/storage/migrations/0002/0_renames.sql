alter table endpoints rename key to internal_id;
alter table endpoints rename profile to kind;
alter table endpoints rename sealed to encrypted_credentials;
alter function track_switch rename to on_enabled_change;
alter trigger track_switch on endpoints rename to on_enabled_change;

alter table positions rename to checkpoints;
alter table checkpoints rename next to next_offset;
alter table checkpoints rename stamp to last_record_timestamp;
alter table checkpoints rename origins to forwarded_offsets;
alter table checkpoints rename as_of to watermark;
alter table checkpoints rename holder to owner_id;

alter table heads rename to stream_state;
alter table stream_state rename head to state;
alter table claims rename to unique_keys;

alter table endpoint_health rename failures to consecutive_dead_deliveries;
alter table endpoint_health rename streak to consecutive_failed_attempts;
alter table endpoint_health rename announced to failing_notified;
alter table endpoint_health rename "off" to disabled;

alter table replay_jobs rename passed_over to resume_cursor;
alter table purges rename to erasure_jobs;
alter table erasure_jobs rename touched_at to heartbeat_at;

alter table events rename profile to kind;
alter table events rename taken_at to log_append_time;
alter table events rename notice to is_operational;
alter table events rename source to record_origin;
alter table receipts rename to record_outcomes;
alter table record_outcomes rename profile to kind;
alter table record_outcomes rename source to record_origin;
alter table later_attempts rename to retry_attempts;

-- Rename the partitions too: their names are `<table>_<day>`.
do $$
declare
    partition record;
begin
    for partition in
        select inhrelid::regclass as old_name, inhparent::regclass as parent from pg_inherits
        where inhparent in ('record_outcomes'::regclass, 'retry_attempts'::regclass)
    loop
        execute format(
            'alter table %s rename to %s_%s',
            partition.old_name, partition.parent, substring(partition.old_name::text from '\d+$')
        );
    end loop;
end $$;
