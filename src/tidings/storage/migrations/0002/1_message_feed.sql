-- Each project's message feed: its messages' event ids in commit order. `core/message_feed.py` has the encoding.

-- The feed stores only hashes of owners and types, so an erasure leaves no name in it.
create function hash_feed_key(key text) returns bigint language sql stable strict
    return ('x' || encode(substr(sha256(convert_to(key, 'UTF8')), 1, 8), 'hex'))::bit(64)::bigint;

create table message_feeds (
    owner_key bigint primary key,
    last_position bigint not null,
    pruned_position bigint not null default 0  -- the highest position of a deleted segment
) with (fillfactor = 50);

create table message_feed_segments (
    owner_key bigint not null,
    type_key bigint not null,  -- the hash of the owner and the type
    position bigint not null,
    entries bytea not null
);

-- Events that a rebuild inserted, possibly before the projector read them.
create table rebuilt_events (
    id uuid primary key,
    rebuilt_at bigint not null default now_ms()
);

-- History before this time has expired.
alter table installation add history_start bigint not null default 0;

-- Add the stored messages in time order, except that each key's messages are in sequence order.
with messages as (
    select id, owner, type, version,
        case when subject is null then log_append_time
            else max(log_append_time) over (partition by owner, subject order by version) end as sort_time
    from events where kind = 'messages' and endpoint is null
), numbered as (
    select *, row_number() over (partition by owner order by sort_time, version, id) - 1 as n from messages
), segments as (
    select owner, type, n / 100 as chunk, max(sort_time) as sort_time,
        string_agg(set_byte('\x00', 0, 99 - (n % 100)::int) || uuid_send(id), '' order by n) as entries
    from numbered group by 1, 2, 3
)
insert into message_feed_segments
select hash_feed_key(owner), hash_feed_key(owner || chr(31) || type),
    max(sort_time * 1000 - chunk * 100) over (partition by owner order by chunk) + (chunk + 1) * 100, entries
from segments;

insert into message_feeds select owner_key, max(position) from message_feed_segments group by 1;

create index on message_feed_segments (owner_key, position);
create index on message_feed_segments (type_key, position);
