//! RabbitMQ Streams through every adapter, on the model broker and on RabbitMQ.

mod brokers;
mod fixture;

mod bad_input;
mod cluster;
mod consuming;
mod deduplication;
mod examples;
mod filtering;
mod flow_control;
mod groups;
mod low_level;
mod management;
mod memory;
mod network_faults;
mod offsets;
mod outages;
mod publishing;
mod python;
mod security;
mod sub_entries;
mod super_streams;

#[global_allocator]
static ALLOCATOR: tickmq_suite::memory::CountingAllocator = tickmq_suite::memory::CountingAllocator;
