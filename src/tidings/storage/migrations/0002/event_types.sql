-- The catalogue of message event types. `schema` and `example` are JSON text, stored as they were given.
create table event_types (
    name text collate "C" primary key,
    description text not null,
    schema text,
    example text
);
