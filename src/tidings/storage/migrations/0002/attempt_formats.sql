-- The endpoint's `format` when an attempt was made, from which history renders the body that it sent.
alter table deliveries add format text;
alter table retry_attempts add format text;

-- Earlier attempts recorded no format. Assume their endpoint's format at the time of this migration.
create table initial_formats (
    endpoint uuid primary key,
    format text not null,
    until bigint not null default now_ms()
);
insert into initial_formats select internal_id, format from endpoints where format is not null;

create or replace view attempts as
    select id, run, number, at, trigger, status, error, duration_ms, peer, coalesce(format, (
        select f.format from deliveries d join initial_formats f using (endpoint)
        where d.id = a.id and a.at < f.until
    )) as format
    from (
        select id, 0 as run, 1 as number, at, trigger, status, null as error, duration_ms, peer, format
        from deliveries where at is not null
        union all
        select id, run, number, at, trigger, status, error, duration_ms, peer, format from retry_attempts
    ) a;
